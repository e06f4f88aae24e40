"""Text that every machine has: the docstrings and the code of Python's standard library."""

import ast
import json
import sysconfig
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import ByteLevelBPETokenizer, Tokenizer

EOS = "<|endoftext|>"


def documents(modules: int | None = None) -> tuple[list[str], list[str]]:
    """Prose and code. A document of code is a top-level class or function."""
    prose, code = [], []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:modules]:
        source = path.read_text(encoding="utf-8")
        module, lines = ast.parse(source), source.split("\n")
        for node in module.body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                code.append("\n".join(lines[node.lineno - 1 : node.end_lineno]))
        for node in ast.walk(module):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                prose.append(ast.get_docstring(node))
    return list(filter(None, prose)), code


def write_corpus(folder: Path, prose: list[str], code: list[str], files: int = 8) -> Path:
    """`prose/*.jsonl.zst` and `code/*.parquet`, both with the field `text`."""
    (folder / "prose").mkdir(parents=True)
    (folder / "code").mkdir()
    for number in range(files):
        with pa.output_stream(folder / f"prose/{number:03}.jsonl.zst") as file:
            for text in prose[number::files]:
                file.write(f"{json.dumps({'text': text})}\n".encode())
        table = pa.table({"text": code[number::files]})
        pq.write_table(table, folder / f"code/{number:03}.parquet", row_group_size=1000)
    return folder


def train_tokenizer(texts: list[str], vocabulary: int) -> Tokenizer:
    """Byte-level BPE, as GPT-2's is."""
    learner = ByteLevelBPETokenizer()
    learner.train_from_iterator(texts, vocabulary, show_progress=False, special_tokens=[EOS])
    return Tokenizer.from_str(learner.to_str())
