"""Record each rule of sqlglot's optimizer as a pass, in an unmodified program.

    pip install ./examples/sqlglot_plugin
    diagnostics run --check-outputs your_script.py

With `--check-outputs`, SQLite runs the query on seeded random rows before and after each rule, and
a rule that changes the query's result is reported.
"""

import contextlib
import functools
import inspect
import random
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from sqlglot import exp
from sqlglot.optimizer import optimizer
from sqlglot.schema import ensure_schema

from diagnostics import record_pass, should_run

ROW_COUNT = 40

Rows = list[tuple[object, ...]]


@contextlib.contextmanager
def record_sqlglot(*, verify: bool, check_outputs: bool) -> Iterator[None]:
    """Patch `optimize` while the block is open. sqlglot has no verifier, so `verify` is unused."""
    original = optimizer.optimize
    signature = inspect.signature(original)

    @functools.wraps(original)
    def optimize(*args: Any, **kwargs: Any) -> exp.Expr:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        arguments = call.arguments
        query = Query(arguments["schema"], arguments["dialect"], check_outputs)
        arguments["rules"] = [wrap_rule(rule, query) for rule in arguments["rules"]]
        with contextlib.closing(query), record_pass("optimize"):
            return original(*call.args, **call.kwargs)

    optimizer.optimize = optimize
    try:
        yield
    finally:
        optimizer.optimize = original


def wrap_rule(rule: Callable[..., exp.Expr], query: Query) -> Callable[..., exp.Expr]:
    """Return `rule`, wrapped so that it is a skippable pass that updates `query`."""
    name = getattr(rule, "__name__", type(rule).__name__)

    def run_rule(expression: exp.Expr, **options: Any) -> exp.Expr:
        if name != "qualify" and not should_run(name, location=rule):  # All rules need `qualify`.
            return expression
        query.expression = expression
        outputs = query.fetch_rows if query.is_checked else None
        with record_pass(
            name, ir=query.format_sql, outputs=outputs, same=have_same_rows, location=rule
        ):
            # A rule may return a new tree, and the check after the pass must see that one.
            query.expression = rule(expression, **options)
        return query.expression

    run_rule.__signature__ = inspect.signature(rule)  # sqlglot inspects a rule's parameters.
    return run_rule


def have_same_rows(before: Rows, after: Rows) -> bool:
    """Compare the rows as multisets, because SQL does not guarantee their order."""
    return Counter(before) == Counter(after)


class Query:
    """The query after the most recent rule, and a database to run it on."""

    expression: exp.Expr

    def __init__(self, schema: Any, dialect: Any, is_checked: bool) -> None:
        self.is_checked = is_checked
        self._schema = schema
        self._dialect = dialect
        self._database: sqlite3.Connection | None = None

    def format_sql(self) -> str:
        return self.expression.sql(self._dialect, pretty=True)

    def fetch_rows(self) -> Rows:
        self._database = self._database or create_database(self._schema, self._dialect)
        return self._database.execute(self.expression.sql("sqlite")).fetchall()

    def close(self) -> None:
        if self._database is not None:
            self._database.close()


def create_database(schema: Any, dialect: Any) -> sqlite3.Connection:
    """Create and fill the tables of `schema`, with few distinct values so that joins match."""
    database, generator = sqlite3.connect(":memory:"), random.Random(0)
    for table, columns in ensure_schema(schema, dialect=dialect).mapping.items():
        types = [exp.DataType.build(data_type, dialect=dialect) for data_type in columns.values()]
        names = ", ".join(quote_identifier(column) for column in columns)
        database.execute(f"CREATE TABLE {quote_identifier(table)} ({names})")
        rows = [
            [generate_value(data_type, generator) for data_type in types] for _ in range(ROW_COUNT)
        ]
        placeholders = ", ".join("?" * len(columns))
        database.executemany(f"INSERT INTO {quote_identifier(table)} VALUES ({placeholders})", rows)
    database.execute("PRAGMA query_only = ON")  # Every check must see the same data.
    return database


def quote_identifier(name: str) -> str:
    return exp.to_identifier(name, quoted=True).sql("sqlite")


def generate_value(data_type: exp.DataType, generator: random.Random) -> object:
    is_number = data_type.is_type(*exp.DataType.NUMERIC_TYPES)
    return generator.choice([None, *(range(-1, 7) if is_number else "abcd")])
