"""The keys of an encrypted store, and the form that they give to its bytes.

An encrypted value is `ENCRYPTED`, the id of a key, a random nonce, and AES-256-GCM's output. Each
log has a key of its own, derived from the store's, so a value opens only where it was written and
no key comes near the number of nonces that GCM allows.
"""

import base64
import os
import re
from collections.abc import Mapping, Sequence
from hashlib import blake2b

from turnlog.errors import InvalidInput, UnreadableLog, WrongKey, needs_extra
from turnlog.session.entries import ENCRYPTED
from turnlog.stores.keys import label_ids

KEY_BYTES = 32
_ID_BYTES, _NONCE_BYTES = 6, 12
_HEADER = len(ENCRYPTED) + _ID_BYTES


class Keyring:
    """Encrypts with the first of its keys, and decrypts with any.

    Attributes:
        ids: Names for the keys that tell nothing of them, in hex.
    """

    def __init__(self, keys: Sequence[bytes | str], source: str = "keys") -> None:
        if isinstance(keys, str | bytes) or not isinstance(keys, Sequence) or not keys:
            raise InvalidInput(f"{source} must list one or more keys, the newest first.")
        with needs_extra("encryption"):
            from cryptography.exceptions import InvalidTag
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        self._cipher, self._invalid = AESGCM, InvalidTag
        secrets = [_secret(key, f"Key {n} of {source}") for n, key in enumerate(keys, 1)]
        self._secrets = {ENCRYPTED + _derive(key, b"id")[:_ID_BYTES]: key for key in secrets}
        self._newest = next(iter(self._secrets))
        self.ids = [header[len(ENCRYPTED) :].hex() for header in self._secrets]

    def is_current(self, data: bytes) -> bool:
        """Whether the value is encrypted with the newest key."""
        return data.startswith(self._newest)

    def encrypt(self, data: bytes, log: str, place: str) -> bytes:
        """The value, for this place in this log."""
        nonce, cipher = os.urandom(_NONCE_BYTES), self._cipher(self._key_of(self._newest, log))
        return self._newest + nonce + cipher.encrypt(nonce, data, place.encode())

    def decrypt(self, data: bytes, log: str, place: str) -> bytes:
        """What `encrypt` was given. A value that is not encrypted is returned as it is."""
        if not data.startswith(ENCRYPTED):
            return data
        header, start = data[:_HEADER], _HEADER + _NONCE_BYTES
        if header not in self._secrets:
            raise self.lacks([header[len(ENCRYPTED) :].hex()])
        cipher = self._cipher(self._key_of(header, log))
        try:
            return cipher.decrypt(data[_HEADER:start], data[start:], place.encode())
        except (self._invalid, ValueError):
            raise UnreadableLog("An encrypted entry is damaged, or has been moved.") from None

    def blind(self, labels: Mapping[str, str]) -> list[dict[str, str]]:
        """For each key, labels that an index can match and that tell nothing of these."""
        ids = [id.encode() for id in label_ids(labels)]
        return [
            {_derive(key, b"label", id).hex(): "" for id in ids} for key in self._secrets.values()
        ]

    def lacks(self, ids: Sequence[str]) -> WrongKey:
        """The error for data that needs one of these keys."""
        return WrongKey(
            f"The store was encrypted with the key {' or '.join(ids)}, and the keys given are "
            f"{', '.join(self.ids)}. Add the right key to TURNLOG_KEYS, or to keys=."
        )

    def _key_of(self, header: bytes, log: str) -> bytes:
        return _derive(self._secrets[header], b"log", log.encode())


def _derive(secret: bytes, purpose: bytes, data: bytes = b"") -> bytes:
    return blake2b(data, key=secret, person=purpose, digest_size=KEY_BYTES).digest()


def _secret(key: object, name: str) -> bytes:
    """A key's bytes. No error shows any of it."""
    if isinstance(key, bytes | bytearray) and len(key) == KEY_BYTES:
        return bytes(key)
    text = key.strip() if isinstance(key, str) else ""
    if re.fullmatch(r"[0-9a-fA-F]{64}", text):
        return bytes.fromhex(text)
    if re.fullmatch(r"[A-Za-z0-9+/_-]{43}=?", text):
        return base64.urlsafe_b64decode(text[:43] + "=")
    raise InvalidInput(
        f"{name} is not {KEY_BYTES} bytes, nor their base64 or hex text. "
        "Make one with: openssl rand -base64 32"
    )
