"""The front end's files, which the live page and the export share, and what a browser may let them do."""

from importlib.resources import files

_FOLDER = files("otel_trajeval.ui") / "static"


def asset_names() -> set[str]:
    return {file.name for file in _FOLDER.iterdir()}


def asset(name: str) -> str:
    return (_FOLDER / name).read_text(encoding="utf-8")


def content_policy(scripts: str, styles: str) -> str:
    """Return a content security policy that allows only these sources of scripts and styles."""
    return (
        f"default-src 'none'; script-src {scripts}; style-src {styles}; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )
