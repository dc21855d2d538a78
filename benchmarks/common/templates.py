"""Published chat templates, as the trl package ships them."""

from importlib.metadata import distribution


def trl_template(name: str) -> str:
    """Return one template's text. This reads a file of trl's, and imports none of its code."""
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()
