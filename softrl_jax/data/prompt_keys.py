"""Short keys by which prompts are compared. Case and spacing make no difference to them."""

import hashlib
import unicodedata

KEY_BYTES = 8  # The chance that any two of a million different prompts share a key is 3e-8.
_FOLDED_ASCII = bytes(ord(" " if chr(code).isspace() else chr(code).lower()) for code in range(128)) * 2


def keys_of(text: str) -> tuple[bytes, bytes]:
    """For a prompt as `Example.text` spells it: its key, and its key without its system message."""
    if text.startswith(("system: ", "developer: ")):
        system, _, rest = text.partition("\n\nuser: ")
        if bare := _normal(rest):
            return _key(_normal(system) + b" user: " + bare), _key(bare)
    key = _key(_normal(text))
    return key, key


def _key(normal: bytes) -> bytes:
    return hashlib.sha256(normal.removeprefix(b"user: ")).digest()[:KEY_BYTES]


def _normal(text: str) -> bytes:
    if not text.isascii():
        return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).encode(errors="surrogatepass")
    # The same result, several times faster.
    folded = text.encode().translate(_FOLDED_ASCII)
    while len(shorter := folded.replace(b"  ", b" ")) < len(folded):
        folded = shorter
    return folded.strip(b" ")
