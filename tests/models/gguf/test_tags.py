import pytest

from warmturn.errors import ModelError
from warmturn.models.gguf import choose_gguf

PARTS = [f"Q8_0/Owl-3B-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
FILES = [
    "README.md",
    "Owl-3B-Q4_K_M.gguf",
    "Owl-3B-UD-Q4_K_M.gguf",
    "Owl-3B-UD-Q5_K_XL.gguf",
    "Owl-3B-IQ4_XS.gguf",
    "Owl-3B.i1-Q6_K.gguf",
    "Owl-3B-Q6_K_L.gguf",
    "owl_3b_q4_0.gguf",
    "owl_3b_q4_0-00001-of-00002.gguf",
    "owl_3b_q4_0-00002-of-00002.gguf",
    "Owl-3B-Q3_K_S-imatrix.gguf",
    "Owl-3B-BF16.gguf",
    "Owl-3B-MXFP4_MOE.gguf",
    *reversed(PARTS),
    "mmproj-Owl-3B-F16.gguf",
    "Owl-3B.mmproj-Q8_0.gguf",
    "mtp-Owl-3B-Q8_0.gguf",
    "Owl-3B-F16-imatrix.gguf",
    "imatrix.gguf",
]


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("Q4_K_M", ["Owl-3B-Q4_K_M.gguf"]),
        ("ud-q4_k_m", ["Owl-3B-UD-Q4_K_M.gguf"]),
        ("Q5_K_XL", ["Owl-3B-UD-Q5_K_XL.gguf"]),
        ("q6_k", ["Owl-3B.i1-Q6_K.gguf"]),
        ("Q4_0", ["owl_3b_q4_0.gguf"]),
        ("Q3_K_S", ["Owl-3B-Q3_K_S-imatrix.gguf"]),
        ("MXFP4_MOE", ["Owl-3B-MXFP4_MOE.gguf"]),
        ("Q8_0", PARTS),
        (PARTS[0], PARTS),
        ("Owl-3B-BF16.gguf", ["Owl-3B-BF16.gguf"]),
    ],
)
def test_a_tag_chooses_all_the_parts_of_one_model(tag, files):
    assert choose_gguf(FILES, tag) == files


@pytest.mark.parametrize("tag", ["F16", "Q4_XS", "Q4_K", "Q4", ""])
def test_a_tag_that_no_model_has_lists_the_tags(tag):
    offered = "BF16, IQ4_XS, MXFP4_MOE, Q3_K_S, Q4_0, Q4_K_M, Q6_K, Q6_K_L, Q8_0, UD-Q4_K_M"
    with pytest.raises(ModelError, match=f"the tags are: {offered}, UD-Q5_K_XL$"):
        choose_gguf(FILES, tag)


def test_a_tag_that_two_models_have_lists_their_names():
    files = ["Owl-3B-Q8_0.gguf", "Owl-7B-Q8_0.gguf"]
    with pytest.raises(ModelError, match="Owl-3B-Q8_0, Owl-7B-Q8_0"):
        choose_gguf(files, "Q8_0")
    assert choose_gguf(files, "7B-Q8_0") == ["Owl-7B-Q8_0.gguf"]


def test_a_missing_part_is_named():
    with pytest.raises(ModelError, match=f"lacks {PARTS[0]}"):
        choose_gguf(PARTS[1:], "Q8_0")
