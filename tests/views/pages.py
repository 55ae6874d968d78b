"""Read a report as a browser would."""

from base64 import b64decode
from html.parser import HTMLParser
from xml.etree import ElementTree

_SVG = "data:image/svg+xml;base64,"


class Page(HTMLParser):
    """`pieces` are the runs of visible text, and `plots` the words in each picture."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.pieces, self.plots = [], [], [], {}
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.pieces)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append(tag)
        self.links += [attributes[name] for name in ("src", "href") if name in attributes]
        if tag == "img":
            image = ElementTree.fromstring(b64decode(attributes["src"].removeprefix(_SVG)))
            words = [text.text for text in image.iterfind(".//{*}text")]
            self.plots.setdefault(attributes["alt"], []).extend(words)

    def handle_data(self, data):
        if data.strip() and self.lasttag != "style":
            self.pieces.append(data.strip())

    def after(self, piece, count=1):
        """What follows the last such piece of text, such as the rest of a table's row."""
        start = len(self.pieces) - self.pieces[::-1].index(piece)
        return self.pieces[start : start + count]
