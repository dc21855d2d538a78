import pytest
from starlette.exceptions import HTTPException

from warmturn.errors import ConfigError
from warmturn.server.access import Access, read_keys

PADDED = "c2VjcmV0LXNlY3JldC1zZWNyZXQ="


def status(check, headers):
    try:
        check(headers)
    except HTTPException as error:
        assert "secret" not in error.detail
        return error.status_code
    return 200


def test_either_header_names_the_tenant():
    access = Access({"secret-a": "ann", "secret-b": "bo"})
    assert access.tenant({"authorization": "bearer  secret-a"}) == "ann"
    assert access.tenant({"authorization": "Bearer unused", "x-api-key": "secret-b"}) == "bo"
    for key in ("", "secret", "secret-aa", "secret-é"):
        assert status(access.tenant, {"x-api-key": key}) == 401
    assert status(access.tenant, {"authorization": "Basic secret-a"}) == 401
    assert Access().tenant({"x-api-key": "anything"}) == ""


@pytest.mark.parametrize(
    ("keys", "metrics_key", "wanted"),
    [
        ({}, None, [200, 200, 200]),
        ({}, "m", [401, 401, 200]),
        ({"a": "ann", "b": "ann"}, None, [401, 200, 401]),
        ({"a": "ann", "b": "bo"}, None, [401, 403, 401]),
        ({"a": "ann", "b": "bo"}, "m", [401, 401, 200]),
    ],
)
def test_no_tenant_reads_figures_that_include_another(keys, metrics_key, wanted):
    access = Access(keys, metrics_key)
    assert [
        status(access.check_metrics_access, {"x-api-key": key}) for key in ("", "a", "m")
    ] == wanted
    assert status(access.tenant, {"x-api-key": "m"}) == (401 if keys else 200)


def test_a_key_without_a_name_is_a_lasting_tenant_of_its_own():
    keys = read_keys(["secret", PADDED, f"ann={PADDED}x", "ann=other"])
    assert keys[f"{PADDED}x"] == keys["other"] == "ann"
    assert keys[PADDED] != keys["secret"] == "key-608a712c58c5"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    text = '# the team\n\nzoë = one  # until May\n\tbo="t#o"\n'.replace("\n", newline)
    (tmp_path / "keys").write_bytes(text.encode(encoding))
    assert read_keys([], tmp_path / "keys") == {"one": "zoë", "t#o": "bo"}


@pytest.mark.parametrize(
    "text", ["", "# none", "ann=", "=secret", "ann secret", "ann,secret", "a=secret\nb=secret"]
)
def test_mistakes_are_refused_without_repeating_the_key(tmp_path, text):
    (path := tmp_path / "keys").write_text(text)
    with pytest.raises(ConfigError, match=r"line \d|no keys") as caught:
        read_keys([], path)
    assert "secret" not in str(caught.value).replace(str(path), "")
