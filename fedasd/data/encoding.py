"""The character encoding of a text file."""

import codecs
import re
from dataclasses import dataclass

import chardet

ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]
ENCODINGS += [f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))] + ["gb18030"]
ENCODING_HINT = (
    "Set data.text_encoding, or text_encoding in this centre's mapping, or save the file as "
    "'CSV UTF-8'."
)


@dataclass(frozen=True)
class TextEncoding:
    """The codec that decoded a file, and whether a setting named it."""

    name: str
    is_declared: bool

    @property
    def is_detected_code_page(self) -> bool:
        """Whether the codec is a statistical estimate. ASCII and Unicode identify themselves."""
        return not self.is_declared and not self.name.startswith(("ascii", "utf"))

    def could_be_misdecoded(self, text: str, expected: str) -> bool:
        """Return whether `text` and `expected` differ only as two decodings of one word would."""
        if text.isascii() or expected.isascii() or text == expected:
            return False
        if self.name.startswith("utf"):  # text in another encoding would not have decoded
            return False
        if re.search("[a-z]", expected):
            return re.split(r"[^\0-\x7f]+", text) == re.split(r"[^\0-\x7f]+", expected)
        return self.is_detected_code_page and len(text) == len(expected)


def detect_encoding(content: bytes) -> str:
    """Return the name of the codec of `content`. chardet gives none for control characters."""
    detection = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=ENCODINGS)
    return codecs.lookup(detection["encoding"] or "utf-8").name
