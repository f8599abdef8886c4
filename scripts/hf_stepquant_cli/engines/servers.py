"""The `eval` command, on two running servers."""

import itertools
from typing import Any

from rich.console import Console

from hf_stepquant.calibration.checking import check_limit
from hf_stepquant.data.requests import read_requests
from hf_stepquant.evaluation.servers import compare_servers
from hf_stepquant.plan.check import MAX_KL

from ..loading import data_source
from ..reporting import Report, table

_ROWS = {
    "tokens": ("Tokens compared", ","),
    "gap": ("Gap in log-probability", ".4f"),
    "kl": ("KL, in nats a token", ".1e"),
    "same_answer": ("Same answer", ".1%"),
    "same_calls": ("Same tool calls", ".1%"),
    "length": ("Tokens a reply", ".1f"),
    "at_limit": ("Replies at the limit", ".1%"),
}


def run(given: dict[str, Any]) -> Report:
    """`given` has the command's parameters."""
    if not all(given[name] for name in ("stock_url", "packed_url", "data")):
        raise ValueError("To compare two servers, pass --stock-url, --packed-url, and prompts or chats with --data.")
    check_limit(given["max_kl"])
    rows = itertools.islice(
        read_requests(data_source(given["data"]), given["column"], given["chat"]), given["limit"] or 256
    )
    requests = [{"model": given["model"], "max_tokens": given["max_new_tokens"] or 1024, **row} for row in rows]
    options = given["batch_size"], given["answer_pattern"], given["max_kl"] or MAX_KL
    return {"servers": compare_servers(given["stock_url"], given["packed_url"], requests, *options)}


def show(console: Console, report: Report) -> None:
    found = report["servers"]
    sides = [found[name] for name in ("stock", "noise", "packed")]
    rows = (
        [label, *("" if side.get(name) is None else format(side[name], style) for side in sides)]
        for name, (label, style) in _ROWS.items()
    )
    title = f"{found['requests']:,} requests, against the stock server's first replies"
    console.print(table(title, ("", "Stock", "Stock again", "Packed"), rows), "")
    if not found["noise"]["kl"]:
        console.print("The stock server repeated itself exactly, so the packed one's KL includes all rounding noise.")
    if found["passed"]:
        console.print(f"The packed server passes: its KL is within {found['max_kl']:g} of the noise.", style="bold")
    else:
        console.print(f"The packed server FAILS: {'; '.join(found['failures'])}.", style="bold red")
