"""A ChatML tokenizer, and TRL's own preparation of chats."""

import time
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
from tokenizers import Tokenizer

from benchmarks.harness import CORES
from benchmarks.language_peers import LENGTH
from examples import corpus

UNMARKED = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
MARKED = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' }}"
    "{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ message.content + '<|im_end|>' }}{% endif %}{{ '\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def chat_tokenizer(tokenizer: Tokenizer, template: str | None = None) -> Any:
    import transformers

    own = Tokenizer.from_str(tokenizer.to_str())
    own.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=own, eos_token="<|im_end|>", pad_token=corpus.EOS, chat_template=template
    )


class Trl:
    """What `SFTTrainer` does before its first step, with a process a core.

    Reading the files comes before the timed interval, and making batches is left out.
    """

    def __init__(self, folder: Path, tokenizer: Any) -> None:
        import datasets
        import transformers
        import trl

        datasets.disable_progress_bars()
        files = sorted(map(str, folder.iterdir()))
        cache = str(folder.parent / "datasets")
        self._chats = datasets.Dataset.from_json(files, cache_dir=cache, keep_in_memory=True)
        config = transformers.GPT2Config(
            vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
        )
        settings = trl.SFTConfig(
            str(folder.parent / "trl"),
            max_length=LENGTH,
            packing=True,
            assistant_only_loss=True,
            dataset_num_proc=CORES,
            use_cpu=True,
            bf16=False,
            report_to="none",
        )
        self._trainer = trl.SFTTrainer(
            transformers.GPT2LMHeadModel(config),
            settings,
            train_dataset=self._chats.select(range(8)),
            processing_class=tokenizer,
        )

    def rate(self) -> float:
        trainer = self._trainer
        started = time.perf_counter()
        packed = trainer._prepare_dataset(
            self._chats, trainer.processing_class, trainer.args, True, None, "train"
        )
        seconds = time.perf_counter() - started
        return pc.sum(pc.list_value_length(packed.data["input_ids"])).as_py() / seconds
