"""The variables that a subclass of `PPOAgent` adds to it."""

import tensorflow as tf

from tfa_ppo._core import model_variables, private_api
from tfa_ppo.errors import UserError


class SubclassVariables:
    """Finds the variables in a subclass's attributes. It is empty until `register_attributes`.

    Attributes:
        builtin_names: The attributes that `PPOAgent` itself sets.
        attributes: The other attributes that hold variables, by name.
    """

    def __init__(self) -> None:
        self.builtin_names: set[str] = set()
        self.attributes: dict[str, object] = {}
        self._builtin_ids: set[int] = set()  # A subclass may alias the actor, for example.
        self._candidates: dict[str, object] = {}
        self._registered_paths: set[str] = set()

    def register_attributes(self, agent: tf.Module) -> None:
        """Registers the variables that `agent` holds. Call it after the agent's constructor."""
        # TensorFlow's tracking attributes reference every attribute, whichever class set it.
        attributes = {
            k: v for k, v in vars(agent).items() if not k.startswith(private_api.TRACKING_PREFIX)
        }
        builtin_values = [value for name, value in attributes.items() if name in self.builtin_names]
        self._builtin_ids = set(
            map(id, [*builtin_values, *model_variables.collect_variables(*builtin_values)])
        )
        self._candidates = {k: v for k, v in attributes.items() if id(v) not in self._builtin_ids}
        variables = self._find_variables()
        for path, variable in variables.items():
            if variable.trainable and not variable.dtype.is_floating:
                raise UserError(f"{path} holds no floats, so make it with trainable=False.")
        self._registered_paths = set(variables)
        attribute_names = {path.split("/")[1] for path in variables}
        self.attributes = {name: self._candidates[name] for name in sorted(attribute_names)}

    def get_variables(self) -> dict[str, tf.Variable]:
        """Returns the variables by path, such as `agent/head/kernel`.

        Raises:
            UserError: If a variable was created after `register_attributes`.
        """
        variables = self._find_variables() if self._candidates else {}
        if unregistered_paths := variables.keys() - self._registered_paths:
            raise UserError(
                f"{min(unregistered_paths)} was made after the agent's constructor, so it is not "
                "trained or restored; build its layer or optimizer in __init__."
            )
        return variables

    def _find_variables(self) -> dict[str, tf.Variable]:
        named = model_variables.get_variables_by_path({"agent": self._candidates})
        return {
            path: variable
            for path, variable in named.items()
            if id(variable) not in self._builtin_ids
        }
