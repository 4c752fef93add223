"""`index.html`: a card for each image, as a static page."""

from collections.abc import Collection, Iterable, Mapping
from html import escape
from urllib.parse import quote

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Uncertainty maps</title>
<style>
  body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #f3f4f6; max-width: 1500px;
         margin: 0 auto; padding: 0 1em 2em; }
  article { background: #fff; border: 1px solid #ddd; border-radius: 6px; margin-top: 1em; padding: .6em 1em; }
  h2 { font-size: 1em; margin: 0; overflow-wrap: anywhere; }
  article p { color: #555; margin: 0; }
  img { width: 100%; }
</style>
<h1>Uncertainty maps</h1>
<p>The least certain image comes first. Aleatoric entropy is doubt that more training data would not remove;
epistemic entropy is doubt that it would. Novelty is how unlike the training pixels a pixel is, in their standard
deviations. Scores are means over the image, with entropies in nats, and are also in <a href="scores.csv">
scores.csv</a>.</p>
"""


def _card(name: str, scores: Mapping[str, float], outputs: Collection[str]) -> str:
    link = quote(name, errors="surrogateescape")
    figures = " · ".join(f"{score} {value:.3g}" for score, value in scores.items())
    for kind, suffix in (("labels", "png"), ("maps", "npz")):
        figures += f' · <a href="{kind}/{link}.{suffix}">{kind}</a>' if kind in outputs else ""
    picture = f'<img loading="lazy" src="panels/{link}.png" alt="Panel of {escape(name)}">'
    panel = f'<a href="panels/{link}.png">{picture}</a>'
    return f"""<article>
<h2>{escape(name)}</h2>
<p>{figures}</p>
{panel if "panels" in outputs else ""}
</article>
"""


def render_page(
    images: Iterable[tuple[str, Mapping[str, float]]], failed: Mapping[str, str], outputs: Collection[str]
) -> str:
    """The page for each image's name and scores, in order, and for each failed input and its cause."""
    failures = "".join(f"<li>{escape(path)}: {escape(cause)}</li>\n" for path, cause in failed.items())
    notice = f"<article><h2>Not predicted</h2>\n<ul>\n{failures}</ul></article>\n" if failed else ""
    return _HEAD + notice + "".join(_card(name, scores, outputs) for name, scores in images) + "</html>\n"
