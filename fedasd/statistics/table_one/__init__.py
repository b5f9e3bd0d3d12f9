"""Table 1: each variable's distribution over persons, overall, by class and by site."""

from fedasd.statistics.table_one.exact import (
    TABLE_ONE_PLAN,
    ValueSums,
    build_table_one,
    list_group_notes,
)

__all__ = ["TABLE_ONE_PLAN", "ValueSums", "build_table_one", "list_group_notes"]
