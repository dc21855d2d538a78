"""The OpenAPI document. Routes read their own bodies, so FastAPI cannot derive the schemas."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from warmturn.server.dialects.base import Json


def describe(app: FastAPI, bodies: Mapping[str, Sequence[type[BaseModel]]]) -> Json:
    """`bodies` gives, by path, the models whose fields make up the request."""
    document = get_openapi(title="warmturn", version=version("warmturn"), routes=app.routes)
    references, found = models_json_schema(
        [(model, "validation") for models in bodies.values() for model in models],
        ref_template="#/components/schemas/{model}",
    )
    schemas = document.setdefault("components", {}).setdefault("schemas", {})
    schemas.update(found["$defs"])
    for path, models in bodies.items():
        body: Json = {"type": "object", "properties": {"model": {"type": "string"}}, "required": []}
        for model in models:
            part = schemas[references[model, "validation"]["$ref"].rpartition("/")[2]]
            body["properties"] |= part["properties"]
            body["required"] += part.get("required", [])
        operation = document["paths"][path]["post"]
        content = {"application/json": {"schema": body}}
        operation["requestBody"] = {"required": True, "content": content}
        operation["responses"]["default"] = {"description": "An error, in the dialect's shape"}
    return document
