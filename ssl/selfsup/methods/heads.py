"""The heads under the import path that the manual offers to a user's own method."""

from selfsup.models.heads import Prototypes, mlp

__all__ = ["Prototypes", "mlp"]
