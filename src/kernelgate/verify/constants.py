"""Finds the constants of a problem's file, which --set can replace."""

import ast


def list_assigned_names(statement: ast.stmt) -> set[str]:
    """Return the names that a statement assigns, as `m, n = 4, 8` does, or none if it is no assignment."""
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return set()
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
