"""Reads and changes the properties of an XMP packet, and leaves the rest of it as it is."""

from collections.abc import Iterator, Sequence
from copy import deepcopy

from lxml import etree

NAMESPACES = {
    "acdsee": "http://ns.acdsee.com/iptc/1.0/",
    "crs": "http://ns.adobe.com/camera-raw-settings/1.0/",
    "darktable": "http://darktable.sf.net/",
    "dc": "http://purl.org/dc/elements/1.1/",
    "digiKam": "http://www.digikam.org/ns/1.0/",
    "exif": "http://ns.adobe.com/exif/1.0/",
    "foveal": "urn:foveal:xmp:1/",
    "MicrosoftPhoto": "http://ns.microsoft.com/photo/1.0/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "xml": "http://www.w3.org/XML/1998/namespace",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "xmpDM": "http://ns.adobe.com/xmp/1.0/DynamicMedia/",
}
# Writers disagree about the slash at the end of Microsoft's namespace.
PREFIXES = {uri.rstrip("/"): prefix for prefix, uri in NAMESPACES.items()}
EMPTY = f"""<?xml version="1.0" encoding="UTF-8"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/">
 <rdf:RDF xmlns:rdf="{NAMESPACES["rdf"]}">
 </rdf:RDF>
</x:xmpmeta>""".encode()

Element = etree._Element


class BadXmp(Exception):
    """The message is a short reason."""


class Xmp:
    """A packet. Names are written as `xmp:Rating`, whatever prefixes the packet itself uses."""

    def __init__(self, content: bytes = EMPTY) -> None:
        parser = etree.XMLParser(resolve_entities=False)
        try:
            self._tree = etree.fromstring(content, parser).getroottree()
        except etree.XMLSyntaxError:
            raise BadXmp("not well-formed XML") from None
        rdf = next(self._tree.iter(_tag("rdf:RDF")), None)
        if rdf is None or self._tree.docinfo.doctype:  # type: ignore[union-attr]
            raise BadXmp("not XMP")
        self._rdf, self._has_declaration = rdf, b"<?xml" in content[:8]

    def __bytes__(self) -> bytes:
        text = etree.tostring(self._tree, encoding="UTF-8", xml_declaration=self._has_declaration)
        return text + b"\n"

    def __contains__(self, name: str) -> bool:
        return any(found == name for found, _, _ in self._properties())

    def get(self, name: str) -> str:
        """A simple property's text, which is empty if the property is absent."""
        values = {_text(owner, key) for found, owner, key in self._properties() if found == name}
        if len(values) > 1:
            raise BadXmp(f"{name} has two values")
        return values.pop() if values else ""

    def items(self, name: str) -> list[str]:
        """An array's texts. Some programs write a lone item as a simple property."""
        return [
            _text(item, key)
            for found, owner, key in self._properties()
            if found == name
            for item in (not key and list(owner.iter(_tag("rdf:li")))) or [owner]
        ]

    def update(self, values: dict[str, str]) -> None:
        """Set simple properties, where they stand if the packet has them."""
        absent = dict(values)
        for name, element, attribute in self._properties():
            if name in values:
                absent.pop(name, None)
                if attribute:
                    element.set(attribute, values[name])
                else:
                    element[:], element.text = [], values[name]
        if absent:
            description = self._add_description(list(absent))
            for name, value in absent.items():
                description.set(_tag(name), value)

    def add_array(self, name: str, kind: str, items: Sequence[str]) -> None:
        """Add a property whose `kind` is `Bag`, `Seq` or `Alt`."""
        parent = etree.SubElement(self._add_description([name]), _tag(name))
        array = etree.SubElement(parent, _tag(f"rdf:{kind}"))
        language = {_tag("xml:lang"): "x-default"} if kind == "Alt" else {}
        for item in items:
            etree.SubElement(array, _tag("rdf:li"), language).text = item

    def copy_from(self, other: "Xmp", unwanted: tuple[str, ...]) -> None:
        """Add the properties of `other` that this packet lacks, unless their names start so."""
        present, source = {name for name, _, _ in self._properties()}, deepcopy(other)
        for name, element, attribute in list(source._properties()):
            if name in present or name.startswith(unwanted):
                if attribute:
                    del element.attrib[attribute]
                elif (parent := element.getparent()) is not None:
                    parent.remove(element)
        for description in list(source._descriptions()):
            description.set(_tag("rdf:about"), "")
            if len(description) or len(description.attrib) > 1:
                self._append(description)
        etree.cleanup_namespaces(self._tree)

    def _descriptions(self) -> Iterator[Element]:
        return self._rdf.iterchildren("*")

    def _properties(self) -> Iterator[tuple[str, Element, str | None]]:
        """Each top-level property's name, its element and, if it is one, its attribute."""
        for description in self._descriptions():
            for attribute in map(str, description.attrib):
                if not (name := _name(attribute)).startswith(("rdf:", "xml:")):
                    yield name, description, attribute
            for element in description.iterchildren("*"):
                yield _name(element.tag), element, None

    def _add_description(self, names: list[str]) -> Element:
        """New properties get their own, as lxml cannot declare a prefix on an existing element."""
        prefixes = {"rdf", *(name.partition(":")[0] for name in names)}
        declared = {prefix: NAMESPACES[prefix] for prefix in sorted(prefixes)}
        # Readers refuse a packet whose descriptions are about different things.
        about = next(filter(None, (d.get(_tag("rdf:about")) for d in self._descriptions())), "")
        description = etree.Element(_tag("rdf:Description"), {_tag("rdf:about"): about}, declared)
        self._append(description)
        return description

    def _append(self, description: Element) -> None:
        description.tail = "\n "
        self._rdf.append(description)


def _tag(name: str) -> str:
    prefix, _, local = name.partition(":")
    return f"{{{NAMESPACES[prefix]}}}{local}"


def _name(tag: str) -> str:
    uri, _, local = tag.removeprefix("{").rpartition("}")
    return f"{PREFIXES.get(uri.rstrip('/'), uri)}:{local}"


def _text(element: Element, attribute: str | None) -> str:
    return (element.get(attribute, "") if attribute else str(element.xpath("string()"))).strip()
