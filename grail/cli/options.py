"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Config = Annotated[Path | None, Option(metavar="FILE", help="A TOML file of settings.")]
LocalDir = Annotated[Path | None, Option(metavar="DIR", help="The local network to join.")]
Cold = Annotated[str | None, Option("--wallet", metavar="NAME", help="The wallet's name.")]
Hot = Annotated[str | None, Option("--hotkey", metavar="NAME", help="The hotkey's name.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N.")]
Model = Annotated[str | None, Option(help="A Hugging Face model's NAME[@REVISION], or a folder.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
DryRun = Annotated[
    bool, Option("--dry-run", help="Follow the network as a new hotkey, and write nothing to it.")
]
Drand = Annotated[
    bool | None, Option("--use-drand/--no-drand", help="All nodes of the subnet must agree.")
]
RevisionFlag = Annotated[
    int | None,
    Option("--revision", metavar="N", help="The protocol's: 1, or 2 for a new subnet."),
]
Env = Annotated[str | None, Option(help="The environment to learn.")]
Data = Annotated[str | None, Option(metavar="PATH", help="The environment's data.")]
ColumnsFlag = Annotated[
    str | None,
    Option("--columns", metavar="KEY=NAME,...", help="The data's own names for columns."),
]
AnswerFormatFlag = Annotated[
    str | None,
    Option(
        "--answer-format",
        metavar="FORMAT",
        help="tags, boxed, answer_tag or plain. [default: tags]",
    ),
]
SystemPrompt = Annotated[str | None, Option(metavar="TEXT", help="Starts every system message.")]
ChatTemplate = Annotated[
    str | None, Option(metavar="FILE", help="For a base model: base, chatml or a Jinja file.")
]
Grader = Annotated[
    str | None, Option(metavar="FILE[:NAME]", help="The Python function of --env function.")
]
Thinking = Annotated[
    str | None, Option(metavar="MODE", help="instructed or native. [default: instructed]")
]
Output = Annotated[Path, Option("--output", "-o", help="What to write.")]
EngineFlag = Annotated[str | None, Option("--engine", help="sglang, vllm or torch.")]
EngineUrls = Annotated[
    list[str] | None, Option("--engine-url", metavar="URL", help="A running server; repeatable.")
]
