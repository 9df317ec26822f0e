"""What `setup: auto` comes to for one run. It is stored, and sent to the hosts, in the place of a setup's commands."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field

AUTO = "auto"
_MARK = "# setup: auto "


@dataclass
class Requirements:
    """What the project asks for, as lines of pip's requirements files. Paths start in the project."""

    sources: list[str] = field(default_factory=list)  # the files that say so
    options: list[str] = field(default_factory=list)  # such as an index to use
    packages: list[str] = field(default_factory=list)
    hashed: list[str] = field(default_factory=list)  # those of them that have hashes, with these
    constraints: list[str] = field(default_factory=list)
    itself: bool = False  # whether to try to install the project too
    digests: dict[str, str] = field(default_factory=dict)  # of the wheels and build settings that the lines lead to


@dataclass
class Recipe:
    tensorflow: str
    keras: str
    pythons: list[str]  # the minor versions that would do, the best first, which is this machine's
    own_python: list[str] = field(default_factory=list)  # the hosts for which the spec names the interpreter
    extras: list[str] = field(default_factory=list)  # what the kind of script needs
    requirements: Requirements = field(default_factory=Requirements)

    @property
    def pins(self) -> str:
        return f"TensorFlow {self.tensorflow} and Keras {self.keras}"

    def encode(self) -> str:
        return _MARK + json.dumps(asdict(self))

    @classmethod
    def decode(cls, setup: str | None) -> Recipe | None:
        """None for a setup of the user's own."""
        if not setup or not setup.startswith(_MARK + "{"):
            return None
        data = json.loads(setup.removeprefix(_MARK))
        return cls(**{**data, "requirements": Requirements(**data["requirements"])})
