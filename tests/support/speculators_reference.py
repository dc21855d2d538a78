"""Trained drafters that the `speculators` package makes, saves, loads and runs."""

import sys
import warnings
from functools import cache
from unittest.mock import MagicMock, patch

import tiny
import torch
from ranked import checkpoint
from rig import pair
from trained import config_of, drafted_ids, new_folder

_CLASS_PREFIXES = {"eagle3": "Eagle3", "dflash": "DFlash", "dspark": "DSpark"}


@cache
def _package():
    """Only its training has loggers that could report anywhere, and that is not imported."""
    sys.path.append(f"{sys.prefix}/speculators")  # where `make test-slow` installs it
    # Only its loader of training data uses these.
    stand_ins = {name: MagicMock() for name in ("datasets", "hs_connectors")}
    sys.modules.update(stand_ins)
    try:
        import speculators
    finally:
        for name in stand_ins:
            del sys.modules[name]
    return speculators


class Reference:
    """`edit` may change the saved folder, before the package loads it again."""

    def __init__(self, kind, family="llama", edit=None, **options):
        speculators = _package()
        self.family = family
        self.folder = new_folder()
        self._kind = kind
        self._target = pair(family)[0]
        about = {
            "algorithm": kind,
            "proposal_methods": [{"proposal_type": "greedy"}],
            "default_proposal_method": "greedy",
            "verifier": {"name_or_path": str(checkpoint(family)), "architectures": []},
        }
        configs = speculators.SpeculatorModelConfig
        config = configs.from_dict(config_of(kind, **options), speculators_config=about)
        model = tiny.sensitise(
            getattr(speculators, f"{_CLASS_PREFIXES[kind]}DraftModel")(config), 3
        )
        if model.use_draft_vocab:
            ids = drafted_ids(config.draft_vocab_size)
            model.d2t.copy_(ids - torch.arange(len(ids)))
            model.t2d[ids] = True
        model.save_pretrained(self.folder)
        if edit:
            edit(self.folder)
        saved = configs.from_pretrained(self.folder)
        saved.transformer_layer_config._attn_implementation = "eager"
        with warnings.catch_warnings(action="ignore"):
            self._model = type(model).from_pretrained(self.folder, config=saved).eval()

    def error(self, guessed):
        """The largest difference from the package, in what `trained.drafts_of` has noted."""
        errors = []
        for history, (drafts, logits, confidences) in guessed.items():
            with warnings.catch_warnings(action="ignore"):
                expected, expected_confidences = self._expected(history, drafts)
            errors.append((logits - expected).abs().max())
            errors.append((confidences - expected_confidences).abs().max())
            best = logits.argmax(1)
            if self._model.use_draft_vocab:
                best = self._model.t2d.nonzero()[best, 0]
            assert drafts == best.tolist()
        return torch.stack(errors).nan_to_num(torch.inf).max().item()

    @torch.no_grad()
    def _expected(self, history, drafts):
        """The logits and the confidence for each draft, given the drafts before it."""
        ids = torch.tensor([[*history, *drafts, *[0] * 8]])  # an anchor needs a block after it
        states = self._target_states(ids)
        tapped = torch.cat([states[layer] for layer in self._model.target_layer_ids], 2)
        anchor = len(history) - 1
        confidences = None
        if self._kind == "eagle3":
            logits = self._eagle(ids, tapped, anchor, len(drafts))
        else:
            logits, confidences = self._block(ids, tapped, states[-1], anchor, len(drafts))
        return logits, logits.softmax(1).amax(1) if confidences is None else confidences

    def _target_states(self, ids):
        """transformers' hidden states, but with the last one as it is before the final norm."""
        last = []
        layer = self._target.base_model.layers[-1]
        with layer.register_forward_hook(lambda _, inputs, output: last.append(output)):
            states = self._target(ids, output_hidden_states=True, use_cache=False).hidden_states
        return [*states[:-1], last[0][0] if isinstance(last[0], tuple) else last[0]]

    def _eagle(self, ids, tapped, anchor, count):
        steps = []
        later = ids[:, 1:]  # each goes with the states of the token before, as in `shift_batch`
        with self._model.lm_head.register_forward_hook(lambda _, x, logits: steps.append(logits)):
            self._model(tapped[:, :-1], later, torch.zeros_like(later), ttt_steps=count)
        return torch.stack([logits[0, anchor - 1] for logits in steps])

    def _block(self, ids, tapped, last, anchor, count):
        is_anchor = torch.zeros_like(ids)
        is_anchor[0, anchor] = 1
        # Its forward gives its results only to the loss.
        core = sys.modules[type(self._model).__module__]
        with patch.object(core, "compute_metrics", return_value=(0, {})) as loss:
            self._model(tapped, ids, is_anchor, last, torch.zeros_like(ids), max_anchors=1)
        logits, _, confidence_logits, *_ = loss.call_args.args
        first = 0 if self._model.config.sample_from_anchor else 1
        places = slice(first, first + count)
        if self._kind != "dspark" or confidence_logits is None:
            return logits[0, places], None
        return logits[0, places], confidence_logits[0, places].sigmoid()
