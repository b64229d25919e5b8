"""Tool definitions and tool calls, in OpenAI's format."""

from typing import Annotated, Any, Literal

from pydantic import Field
from typing_extensions import TypedDict

from deployments.schemas.base import RequestModel, Text

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]


class FunctionDefinition(RequestModel):
    name: ToolName
    description: Text = ""
    parameters: dict[str, Any] = {}
    strict: bool | None = None  # the grammar must enforce the whole schema, with properties in its order

    @property
    def arguments_schema(self) -> dict[str, Any]:
        """The JSON Schema of the arguments. `additionalProperties` defaults to false if `properties` lists them."""
        schema = {"type": "object", **(self.parameters or {"properties": {}})}
        lists_all_properties = "properties" in schema and schema.keys().isdisjoint({"allOf", "anyOf", "oneOf", "$ref"})
        return {"additionalProperties": False, **schema} if lists_all_properties else schema


class Tool(RequestModel):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class NamedFunction(RequestModel):
    name: ToolName


class NamedToolChoice(RequestModel):
    type: Literal["function"] = "function"
    function: NamedFunction


class FunctionCallParam(RequestModel):
    name: Text
    arguments: Text | dict[str, Any] = "{}"


class ToolCallParam(RequestModel):
    """A tool call in an assistant message of a request."""

    id: Text = ""
    index: int | None = None
    type: Literal["function"] = "function"
    function: FunctionCallParam


class FunctionCall(TypedDict):
    name: str
    arguments: str  # JSON


class ToolCall(TypedDict):
    """A tool call in a response."""

    id: str
    index: int
    type: Literal["function"]
    function: FunctionCall
