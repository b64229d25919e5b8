"""A verifier's tasks, configured or loaded, and the task that a prompt belongs to."""

import re
from collections.abc import Iterable, Mapping

from deployments.common.errors import BadRequestError, NotFoundError
from deployments.config.base import NAME_PATTERN
from deployments.config.models.verifier import VerifierConfig
from deployments.schemas.verification.certificate import Certificate
from deployments.schemas.verification.fingerprint import ANY_TASK, LoadedModel, ModelFingerprint, hash_json
from deployments.schemas.verification.messages import Prompt
from deployments.schemas.verification.task import TaskDefinition


class TaskRegistry:
    def __init__(self, config: VerifierConfig, certificates: Mapping[str, Certificate]) -> None:
        """Combine the configured tasks with those that `certificates` define. A configured task takes precedence."""
        self._default_task = config.default_task
        self._configured = config.tasks
        self.loaded = {
            name: certificate.definition
            for name, certificate in certificates.items()
            if certificate.definition and name not in config.tasks
        }

    @property
    def names(self) -> list[str]:
        return [*self._configured, *self.loaded]

    def define_task(self, name: str, definition: TaskDefinition | None) -> None:
        """Add a task to this registry. If `definition` is None, check that the task exists."""
        if definition is None:
            self.get_definition(name)
        elif name in self._configured:
            raise BadRequestError(
                f"task: the config already defines {name}; choose another name, or leave out the template"
            )
        elif not re.fullmatch(NAME_PATTERN, name):
            raise BadRequestError("task: a name has only letters, digits, dots, hyphens and underscores")
        else:
            self.loaded[name] = definition

    def get_definition(self, name: str) -> TaskDefinition:
        definition = self._configured.get(name) or self.loaded.get(name)
        if definition is None:
            raise NotFoundError(f"task: {name[:100]!r} is unknown; the tasks are {self.names}")
        return definition

    def get_call_definition(self, name: str) -> TaskDefinition | None:
        """Return the definition to send with each model call, or None for a YES/NO task in the replicas' config."""
        configured = self._configured.get(name)
        if configured and configured.labels:
            return configured.definition
        return self.loaded.get(name)

    def get_call_definitions(self, prompts: Iterable[Prompt]) -> dict[str, TaskDefinition]:
        """Return, by task name, the definitions to send to a model with `prompts`."""
        names = {prompt.task for prompt in prompts if prompt.task}
        definitions = {name: self.get_call_definition(name) for name in names}
        return {name: definition for name, definition in definitions.items() if definition}

    def get_fingerprint(self, name: str, model: LoadedModel) -> ModelFingerprint | None:
        """Return `model`'s fingerprint for the task, or None if its replica's config lacks the task."""
        definition = self.get_call_definition(name)
        if definition is None:
            return model.fingerprints.get(name)
        base_fingerprint = model.fingerprints.get(ANY_TASK)
        return base_fingerprint.bind_task(definition) if base_fingerprint else None

    def assign_task(self, prompt: Prompt) -> Prompt:
        """Return `prompt` with `task` set to the task that applies. Raise if its fields do not match that task."""
        name = self._find_task_name(prompt)
        return prompt if name == prompt.task else prompt.model_copy(update={"task": name})

    def _find_task_name(self, prompt: Prompt) -> str | None:
        """Return `prompt`'s task or the default one, or None if neither applies. Raise if its fields do not match."""
        name = prompt.task or self._default_task
        if name is None:
            if prompt.fields is not None:
                raise BadRequestError(f"task: fields need one; the tasks are {self.names}")
            return None
        expected_fields = self.get_definition(name).fields
        if prompt.fields is None:
            if expected_fields and prompt.task:
                raise BadRequestError(
                    f"fields: the task {name} has a template, so it takes the fields {expected_fields}"
                )
            # A default task with a template does not apply to a prompt with no fields.
            return None if expected_fields else name
        if not expected_fields:
            raise BadRequestError(f"fields: the task {name} has no template, so it takes inputs or messages")
        if set(prompt.fields) != set(expected_fields):
            raise BadRequestError(f"fields: the task {name} takes exactly {expected_fields}")
        return name


def hash_prompt(prompt: Prompt) -> str:
    """Hash the prompt's text and form. The task and alpha are not included."""
    return hash_json(prompt.model_dump(include={"inputs", "messages", "fields"}, exclude_none=True))
