"""Private keys, and the cards that distribute the centres' public keys."""

import re
from hashlib import sha256
from pathlib import Path
from typing import Annotated, TypeVar, cast

import tomlkit
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA384
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from pydantic import Field, ValidationError, field_validator

from fedasd.errors import FedasdError
from fedasd.federation.masking import hash_membership
from fedasd.storage import write_atomically
from fedasd.study import Settings
from fedasd.study.files import format_validation_error, read_toml
from fedasd.study.settings import make_optional_field

CA_CERTIFICATE_FILE = "ca.pem"
NODE_KEY_FILE = "node.key"
CENTRE_NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_ -]{0,59}$"
MIN_CENTRE_COUNT = 3  # with two centres, each could subtract its reply from the sum
DISPLAYED_FINGERPRINT_LENGTH = 32
SIGNATURE_ALGORITHM = ec.ECDSA(SHA384())

SettingsT = TypeVar("SettingsT", bound=Settings)


class Card(Settings):
    """The name and public key of a centre. It contains no secret."""

    name: Annotated[str, Field(pattern=CENTRE_NAME_PATTERN)]
    node_key: str  # ECDSA P-384 in OpenSSH format, which Flower uses for node authentication
    # Format 1 only, and unused for masking. It cannot be migrated away: other centres hold copies
    # of the card, and their approvals include this value in their fingerprints.
    mask_key: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = make_optional_field(None)

    @field_validator("node_key")
    @classmethod
    def _validate_node_key(cls, text: str) -> str:
        public_key = serialization.load_ssh_public_key(text.encode())
        if not isinstance(public_key, ec.EllipticCurvePublicKey):
            raise ValueError("not an ECDSA key")
        return text

    @property
    def public_key(self) -> ec.EllipticCurvePublicKey:
        """The parsed `node_key`, which also verifies the centre's masking key in each run."""
        public_key = serialization.load_ssh_public_key(self.node_key.encode())
        return cast(ec.EllipticCurvePublicKey, public_key)

    @property
    def flower_key(self) -> bytes:
        """The public key in the encoding that the SuperLink uses."""
        return public_key_to_bytes(self.public_key)

    @property
    def digest(self) -> str:
        """The SHA-256 of the card, which identifies it in a proposal."""
        return sha256(self.model_dump_json().encode()).hexdigest()

    def write_file(self, directory: Path) -> Path:
        """Write a world-readable NAME.card in `directory`, and return its path."""
        path = directory / f"{self.name}.card"
        write_atomically(path, tomlkit.dumps(self.model_dump()).encode())
        path.chmod(0o644)
        return path


def read_settings(settings_type: type[SettingsT], path: Path) -> SettingsT:
    """Read the TOML file at `path` and validate it as `settings_type`."""
    try:
        return settings_type.model_validate(read_toml(path))
    except ValidationError as error:
        raise FedasdError(f"{path}: {format_validation_error(error)}") from None


def read_cards(*paths: Path) -> dict[str, Card]:
    """Read cards, sorted by name. Identical cards are merged, and conflicting ones are an error."""
    cards: dict[str, Card] = {}
    for path in paths:
        card = read_settings(Card, path)
        for other in cards.values():
            has_same_name = other.name.casefold() == card.name.casefold()
            if other != card and (has_same_name or other.node_key == card.node_key):
                raise FedasdError(
                    f"{path}: its name or node_key conflicts with the card of {other.name}. "
                    "Remove the older card."
                )
        cards[card.name] = card
    return dict(sorted(cards.items()))


def compute_fingerprint(cards: dict[str, Card]) -> str:
    """Hash the names and keys in `cards`, so that two parties can compare their memberships."""
    return hash_membership(
        {name: bytes.fromhex(card.mask_key or card.digest) for name, card in cards.items()}
    )


def format_fingerprint(cards: dict[str, Card]) -> str:
    """Return the prefix of the membership fingerprint that stewards compare out of band."""
    return compute_fingerprint(cards)[:DISPLAYED_FINGERPRINT_LENGTH]


def generate_centre_keys(centre_directory: Path, name: str) -> Path:
    """Write a new private key and card, overwriting existing ones, and return the card's path."""
    if not re.match(CENTRE_NAME_PATTERN, name):
        raise FedasdError(f"--name {name}: use up to 60 letters, digits, spaces, - and _.")
    private_key = ec.generate_private_key(ec.SECP384R1())
    write_atomically(
        centre_directory / NODE_KEY_FILE, serialize_private_key(private_key), durable=True
    )
    public_key = private_key.public_key().public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    )
    return Card(name=name, node_key=public_key.decode()).write_file(centre_directory)


def load_node_key(centre_directory: Path) -> ec.EllipticCurvePrivateKey:
    """Load the private key that authenticates the centre to the SuperLink."""
    return read_private_key(centre_directory / NODE_KEY_FILE)


def read_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    """Read an unencrypted PEM private key."""
    private_key = serialization.load_pem_private_key(path.read_bytes(), None)
    return cast(ec.EllipticCurvePrivateKey, private_key)


def serialize_private_key(private_key: ec.EllipticCurvePrivateKey) -> bytes:
    """Encode `private_key` as unencrypted PKCS #8 PEM."""
    return private_key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
