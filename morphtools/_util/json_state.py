"""Plain Python state that goes into a `tf.train.Checkpoint`, and the check of whose state it is."""

import json
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from morphtools.errors import MorphtoolsError

_MOST_LINES = 20


class JsonState(tf.train.experimental.PythonState):
    """Saves `state()` with an `identity()`, and refuses to restore under another identity.

    TensorFlow restores such objects before any variable, so a refusal leaves everything as it was.
    """

    version = 1

    def identity(self) -> dict[str, Any]:
        """Returns what must be the same where the state is restored."""
        raise NotImplementedError

    def state(self) -> dict[str, Any]:
        """Returns what to save."""
        raise NotImplementedError

    def set_state(self, state: dict[str, Any]) -> None:
        """Takes what was saved."""
        raise NotImplementedError

    def optional_keys(self) -> Collection[str]:
        """Returns the keys of the identity that count only where both sides have a value."""
        return ()

    def serialize(self) -> str:
        content = {"version": self.version, "identity": self.identity(), "state": self.state()}
        return json.dumps(content)

    def deserialize(self, string_value: str | bytes) -> None:
        if problems := self.differences(string_value):
            raise mismatch("The checkpoint", problems)
        self.set_state(json.loads(string_value)["state"])

    def differences(self, saved: str | bytes) -> list[str]:
        """Lists how the identity in a saved string differs from this one."""
        content = json.loads(saved)
        if content["version"] > self.version:
            return [f"its format has version {content['version']}. Upgrade morphtools"]
        theirs, own = content["identity"], json.loads(json.dumps(self.identity()))
        for key in self.optional_keys():
            if theirs.get(key) is None or own.get(key) is None:
                theirs[key] = own[key] = None
        return [
            f"{key}: {theirs.get(key, 'absent')} in the checkpoint, {own.get(key, 'absent')} here"
            for key in own | theirs
            if theirs.get(key) != own.get(key)
        ]


def mismatch(subject: str, problems: list[str]) -> MorphtoolsError:
    """Returns the error for a checkpoint that is not of these objects."""
    listed = "".join(f"\n  {line}" for line in problems[:_MOST_LINES])
    if len(problems) > _MOST_LINES:
        listed += f"\n  and {len(problems) - _MOST_LINES} more"
    return MorphtoolsError(f"{subject} does not match, and nothing was restored:{listed}")
