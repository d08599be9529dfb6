"""Reads a page as a browser's parser would."""

from html.parser import HTMLParser


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self._parts = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self._parts).split())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes += attrs

    def handle_data(self, data):
        if self.lasttag != "style":
            self._parts.append(data)

    @property
    def is_inert(self):
        """It has nothing that could run, or load."""
        addresses = [value for name, value in self.attributes if name in ("src", "href")]
        has_handler = any(name.startswith("on") for name, _ in self.attributes)
        return "script" not in self.tags and not has_handler and all(x.startswith(("#", "data:")) for x in addresses)
