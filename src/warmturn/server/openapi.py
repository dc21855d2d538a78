"""Writes the OpenAPI document.

The routes read their own bodies, so FastAPI does not know the bodies' schemas. They are added here.
"""

from collections.abc import Mapping, Sequence
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from warmturn.server.dialects.base import Json


def openapi_document(app: FastAPI, body_models: Mapping[str, Sequence[type[BaseModel]]]) -> Json:
    """Return the document. `body_models` has, by path, the models that make up a POST's body."""
    document = get_openapi(title="warmturn", version=version("warmturn"), routes=app.routes)
    references, definitions = models_json_schema(
        [(model, "validation") for models in body_models.values() for model in models],
        ref_template="#/components/schemas/{model}",
    )
    schemas = document.setdefault("components", {}).setdefault("schemas", {})
    schemas.update(definitions["$defs"])
    for path, models in body_models.items():
        # Every API has a `model` field. The server ignores it, so no pydantic model declares it.
        body: Json = {"type": "object", "properties": {"model": {"type": "string"}}, "required": []}
        for model in models:
            schema_name = references[model, "validation"]["$ref"].rpartition("/")[2]
            schema = schemas[schema_name]
            body["properties"] |= schema["properties"]
            body["required"] += schema.get("required", [])
        operation = document["paths"][path]["post"]
        content = {"application/json": {"schema": body}}
        operation["requestBody"] = {"required": True, "content": content}
        operation["responses"]["default"] = {"description": "An error, in the dialect's shape"}
    return document


def require_one_of(document: Json, path: str, fields: Sequence[str]) -> None:
    """Have the body of a POST need exactly one of `fields`, and nothing else."""
    body = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    body["required"] = []
    body["oneOf"] = [{"required": [field]} for field in fields]
