"""Every key of a recipe, with its type, default and meaning."""

import math
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from areno.recipe.methods import METHODS, Method, sft
from areno.recipe.user_code import IN_A_FILE, locate_file
from areno.recipe.values import FolderOrHubId, LocalPath, OneOrMore, Section, at_most, locate
from areno.textfile import plain_name

Fraction = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[PositiveInt, at_most(10**12)]
Size = Annotated[PositiveInt, at_most(10**6)]
Name = Annotated[str, Field(min_length=1)]
OwnMethod = Annotated[str, Field(pattern=IN_A_FILE, examples=["FILE.py:CLASS"])]


class HyperConnections(Section):
    short_for = "streams"

    streams: Literal[2, 4, 8] = 4
    """Number of residual streams."""


class Model(Section):
    short_for = "name"

    name: FolderOrHubId
    """A hub id, or a folder with a transformers model."""
    revision: Name | None = None
    """Branch, tag or commit on the hub."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Precision of the computation. `auto` takes the fastest that the device supports."""
    init: Literal["pretrained", "random"] = "pretrained"
    """`random` builds the model from its config alone."""
    quantize: Literal["none", "nf4", "fp8"] = "none"
    """Stores the frozen weights in fewer bits. Needs LoRA; `nf4` needs the `bitsandbytes` extra."""
    quantize_experts: bool = True
    """Holds routed experts in 4 bits under LoRA: in NF4 with `quantize: nf4`, or in MXFP4 if published so."""
    trust_remote_code: bool = False
    """Allows Python code from the model's repository to run."""
    adapter: FolderOrHubId | None = None
    """A PEFT adapter to go on training. Its own settings take the place of `lora`."""
    tokenizer: FolderOrHubId | None = None
    """Where the tokenizer comes from, if not from `name`."""
    added_tokens: Annotated[list[Name], OneOrMore()] = Field(default=[])
    """Tokens to add to the vocabulary. Their embeddings are trained."""
    config: dict[str, Any] = Field(default={})
    """Values to change in the model's config. With `init: random` and a `model_type`, the whole config."""
    processor: dict[str, Any] = Field(default={})
    """Settings to change in the processor of a model that sees, such as `{do_image_splitting: false}`."""
    hyper_connections: HyperConnections | None = None
    """Gives a dense model several residual streams, joined by manifold-constrained hyper-connections (mHC)."""


class Columns(Section):
    messages: Name | None = None
    """Column with the whole conversation, in OpenAI or ShareGPT form."""
    system: Name | None = None
    """Column with the system prompt."""
    prompt: Name | None = None
    """Column with the user's message, or with the conversation so far."""
    input: Name | None = None
    """Column with text that follows the prompt after a blank line, as in Alpaca."""
    response: Name | None = None
    """Column with the answer to learn."""
    chosen: Name | None = None
    """Column with the preferred answer."""
    rejected: Name | None = None
    """Column with the answer that is not preferred."""
    text: Name | None = None
    """Column with plain text, which is trained whole and without a chat template."""
    label: Name | None = None
    """For `kto`, the column that marks an answer good or bad. Otherwise the class of `text`, to train a classifier."""
    tools: Name | None = None
    """Column with the tools that the assistant may call."""
    image: Literal[False] | Name | None = None
    """Column with the row's image or images. `false` leaves a column of that name unused."""


class Source(Section):
    short_for = "path"

    path: LocalPath | None = None
    """A file, a folder of files or a glob: JSONL, JSON, CSV, TSV, Excel, Parquet, Arrow or text, compressed or not."""
    hub: Name | None = None
    """A data set on the Hugging Face hub, in place of `path`. Needs the `datasets` extra."""
    subset: Name | None = None
    """The hub data set's configuration."""
    split: Name = "train"
    """The hub data set's split, or a slice of it such as `train[:1000]`."""
    limit: Count | None = None
    """Reads only this many rows, from the start."""
    weight: PositiveFloat = 1.0
    """How often each row is seen in an epoch: 2 repeats the rows, 0.25 takes a seeded quarter of them."""
    columns: Columns | None = None
    """Takes the place of `data.columns` for this source."""
    encoding: Name | None = None
    """The files' text encoding, such as `cp1251`. UTF-8, UTF-16, UTF-32 and Windows-1252 need no naming."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"{encoding!r} is no known encoding; examples are cp1251, gbk and shift_jis") from None
        return encoding

    @model_validator(mode="after")
    def _one_place(self) -> "Source":
        if (self.path is None) == (self.hub is None):
            raise ValueError("give either `path` or `hub`")
        if self.path and (self.subset or self.split != "train"):
            raise ValueError("`subset` and `split` belong to a `hub` data set; remove them")
        return self


Sources = Annotated[list[Source], Field(min_length=1), OneOrMore()]


class Data(Section):
    short_for = "train"

    train: Sources
    """The training data: one source or a list of them."""
    eval: Fraction | Sources | None = Field(default=None, union_mode="left_to_right")
    """Held-out data, given like `train`; or the fraction of `train` to hold out."""
    columns: Columns | None = None
    """Which column holds what. Needed only where the layout is not recognised."""
    max_length: Annotated[int, Field(ge=2)] = 2048
    """Most tokens in a sequence."""
    overlong: Literal["auto", "drop", "truncate", "split", "error"] = "auto"
    """What becomes of a longer row. `auto` splits plain text into pieces and drops any other row."""
    train_on: Literal["assistant", "last", "all"] = "assistant"
    """Which tokens of a conversation are trained: every assistant turn, the last one, or all tokens."""
    max_pixels: PositiveInt = 1_000_000
    """A larger image is shrunk to this many pixels before the model's processor gets it."""
    packing: bool = True
    """Joins rows end to end instead of padding them. Changes speed and memory only."""
    chat_template: LocalPath | None = None
    """A Jinja file to use in place of the tokenizer's chat template. It is saved with the result."""
    template_options: dict[str, Any] = Field(default={})
    """Variables for the chat template, such as `{enable_thinking: false}`."""


def is_pattern(target: str) -> bool:
    """Whether one of `lora.targets` is a regular expression. A name has only letters, digits, `_`, `-` and dots."""
    return re.search(r"[\\*+?|^$()\[\]{}]", target) is not None


class Lora(Section):
    rank: Size = 16
    """Rank of each adapter."""
    alpha: PositiveFloat = 32.0
    """An adapter's output is scaled by `alpha / rank`."""
    dropout: Fraction = 0.0
    """Dropout on an adapter's input."""
    targets: Literal["auto", "all-linear"] | Annotated[list[Name], Field(min_length=1), OneOrMore()] = "auto"
    """The layers to adapt: names such as `[q_proj, v_proj, lm_head]`, or regular expressions for their whole paths.
    `auto` takes the blocks' projections, and `all-linear` every linear layer but the head. None is in a tower."""
    dora: bool = False
    """Also learns each output's magnitude (DoRA)."""
    rslora: bool = False
    """Scales by `alpha / sqrt(rank)` instead (rsLoRA)."""
    experts: bool = False
    """Also adapts the experts of a mixture-of-experts model."""
    vision: bool = False
    """Also adapts the linear layers of the vision tower and its projector. Needs rows with images."""

    @model_validator(mode="after")
    def _experts_are_plain(self) -> "Lora":
        if self.experts and (self.dropout or self.dora):
            raise ValueError("adapters on `experts` have neither `dropout` nor `dora`; remove one of the two")
        return self

    @field_validator("targets", mode="before")
    @classmethod
    def _split_names(cls, targets: Any) -> Any:
        if not isinstance(targets, str) or is_pattern(targets):
            return targets
        if plain_name(targets) == "all_linear":
            return "all-linear"
        return [name.strip() for name in targets.split(",")] if "," in targets else targets

    @field_validator("targets")
    @classmethod
    def _patterns_compile(cls, targets: Any) -> Any:
        for pattern in filter(is_pattern, targets if isinstance(targets, list) else []):
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"{pattern} is no regular expression: {error}. Any text is `.*`") from None
        return targets


class Train(Section):
    epochs: Annotated[PositiveFloat, at_most(10**9)] = 1.0
    """Passes over the training data."""
    steps: Count | None = None
    """Number of optimiser steps. Takes the place of `epochs`."""
    batch_size: PositiveInt = 16
    """Rows per optimiser step, over all devices."""
    micro_batch_tokens: Literal["auto"] | PositiveInt = "auto"
    """Most tokens in one forward pass on one device. Changes speed and memory only."""
    optimizer: Literal["adamw", "adamw_8bit", "muon", "sgd"] = "adamw"
    """The optimiser. `adamw_8bit` keeps each moment in a byte; `muon` leaves embeddings and norms to AdamW."""
    storage: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the trained weights, their gradients and moments. `auto` is bfloat16 where a GPU trains all weights so."""
    lr: NonNegativeFloat = 2e-4
    """Peak learning rate. For dpo, kto and grpo the default is 2e-5; without LoRA, 1e-6, and for the others 2e-5."""
    min_lr: NonNegativeFloat = 0.0
    """The floor towards which the learning rate falls after the warm-up."""
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] = Field(default=[0.9, 0.999])
    """AdamW's two decay rates, for the mean of the gradient and of its square. The default is `[0.9, 0.999]`."""
    weight_decay: NonNegativeFloat = 0.0
    """Weight decay."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate falls after the warm-up."""
    warmup: NonNegativeInt | Fraction = 0.03
    """Length of the warm-up: a number of steps, or a fraction of the run."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Gradients are clipped to this norm; 0 turns clipping off."""
    shuffle: bool = True
    """Visits the rows in a new seeded order each epoch."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the order of rows, the held-out split, new weights, dropout and sampling."""
    save_every: NonNegativeInt = 200
    """Steps between checkpoints; 0 saves one only when the run is interrupted."""
    keep: PositiveInt = 2
    """Number of checkpoints to keep."""
    eval_every: NonNegativeInt = 100
    """Steps between evaluations; 0 evaluates only at the start and the end."""
    eval_answers: Annotated[NonNegativeInt, at_most(10**12)] = 0
    """Number of held-out rows that the model answers in each evaluation, for scores such as `eval_exact_match`."""
    best: Literal["auto"] | bool | Name = "auto"
    """The evaluation's metric that picks `best/`. `auto` is `eval_loss`, or `reward` for grpo; `false` keeps none."""
    patience: PositiveInt | None = None
    """Number of evaluations without a new best after which the run ends as finished."""
    samples: Annotated[NonNegativeInt, at_most(10**12)] = 3
    """Number of prompts that the model answers before and after training, for the report."""
    checkpointing: Literal["auto", "offload"] | bool = "auto"
    """Recomputes activations to save memory. `offload` also moves each layer's input to the host."""
    parallel: Literal["ddp", "fsdp"] = "ddp"
    """How several devices share the model: a copy on each, or a shard on each."""
    trackers: Annotated[list[Literal["tensorboard", "wandb"]], OneOrMore()] = Field(default=[])
    """Where else to log metrics. Each needs the extra of its name."""

    @field_validator("betas", mode="wrap")
    @classmethod
    def _two_rates(cls, betas: Any, validate: Any, info: ValidationInfo) -> list[float]:
        try:
            betas = validate(betas)
        except ValidationError:
            raise ValueError("expected two numbers ≥ 0 and < 1, as in [0.9, 0.95]") from None
        if info.data.get("optimizer") == "sgd" and betas != cls.model_fields["betas"].default:
            raise ValueError("`optimizer: sgd` has no betas; remove one of the two")
        return betas

    def total_steps(self, rows: int) -> int:
        """The length of a run on this many rows. An epoch's last step may be short."""
        return self.steps or max(math.ceil(round(self.epochs * math.ceil(rows / self.batch_size), 6)), 1)

    def warmup_steps(self, total: int) -> int:
        return self.warmup if isinstance(self.warmup, int) else math.ceil(round(self.warmup * total, 6))


class Dpo(Section):
    beta: PositiveFloat = 0.1
    """How strongly the policy is held to the reference. The default for `simpo`, where it scales the rewards, is 2."""
    loss: Literal["sigmoid", "ipo", "simpo", "orpo"] = "sigmoid"
    """The preference loss. `simpo` and `orpo` need no reference."""
    gamma: NonNegativeFloat = 0.5
    """The margin that `simpo` asks for."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The share of preferences assumed to be wrong."""
    sft_weight: NonNegativeFloat = 0.0
    """Weight of an added SFT loss on the chosen answers. The default for `orpo` is 1."""

    @property
    def has_reference(self) -> bool:
        return self.loss in ("sigmoid", "ipo")

    @model_validator(mode="after")
    def _fit_the_loss(self) -> "Dpo":
        if self.label_smoothing and self.loss in ("ipo", "orpo"):
            raise ValueError(f"`loss: {self.loss}` has no label smoothing; remove one of the two")
        if self.gamma != type(self).model_fields["gamma"].default and self.loss != "simpo":
            raise ValueError("`gamma` belongs to `loss: simpo`; set that, or remove it")
        if self.loss == "simpo" and "beta" not in self.model_fields_set:
            self.beta = 2.0
        if self.loss == "orpo" and "sft_weight" not in self.model_fields_set:
            self.sft_weight = 1.0
        return self


class Kto(Section):
    beta: PositiveFloat = 0.1
    """How strongly the policy is held to the reference."""
    good_weight: PositiveFloat = 1.0
    """Factor on the loss of an answer whose `label` is true."""
    bad_weight: PositiveFloat = 1.0
    """Factor on the loss of an answer whose `label` is false."""


class Function(Section):
    """Python of the user's that a run calls."""

    short_for = "name"

    name: Name
    timeout: PositiveFloat
    workers: Literal["auto"] | PositiveInt = "auto"
    """Calls made side by side. `auto` is 32 for a function that is async or turns out to wait, and otherwise 1."""

    @field_validator("name", mode="before")
    @classmethod
    def _locate_file(cls, name: Any) -> Any:
        return locate_file(name)


class Reward(Function):
    name: Name
    """`exact_match`, `final_number`, `regex`, `valid_json`, `tool_call`, or your own as `file.py:function`."""
    timeout: PositiveFloat = 300.0
    """Seconds that one call may take."""
    weight: float = 1.0
    """Its factor in the total reward."""
    field: Name = "answer"
    """Column with the right answer. A row without an `answer` column gets its response under that name."""
    pattern: Name | None = None
    """The regular expression that `regex` looks for."""

    @model_validator(mode="after")
    def _regex_has_pattern(self) -> "Reward":
        if self.name == "regex" and self.pattern is None:
            raise ValueError("`regex` needs a pattern: write `{name: regex, pattern: ...}`")
        return self


class Environment(Function):
    name: Name
    """A class as `file.py:Class`, with a method `reset(**row)`, its tools as public methods, and maybe `get_reward`."""
    timeout: PositiveFloat = 60.0
    """Seconds that one call of any of its methods may take."""

    @field_validator("name", mode="before")
    @classmethod
    def _locate_whole_file(cls, name: Any) -> Any:
        return locate(name) if isinstance(name, str) and name.endswith(".py") else name


class Grpo(Section):
    rewards: Annotated[list[Reward], OneOrMore()] = Field(default=[])
    """What a completion is scored by: one reward or a list of them."""
    environment: Environment | None = None
    """Tools for the model to call over several turns."""
    max_turns: PositiveInt = 8
    """Most turns of the model in an episode with an environment."""
    group_size: Annotated[int, Field(ge=2), at_most(10**6)] = 8
    """Completions sampled for each prompt."""
    max_new_tokens: Size = 256
    """Most tokens in a completion; with an environment, in all its turns and tool results together."""
    temperature: PositiveFloat = 1.0
    """Sampling temperature."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Samples only from the likeliest tokens that together have this probability."""
    loss: Literal["dapo", "grpo", "dr_grpo", "gspo", "cispo"] = "dapo"
    """How the probability ratio is clipped, and what the loss is a mean over."""
    scale_rewards: bool = True
    """Divides each advantage by the standard deviation of its group's rewards."""
    clip: PositiveFloat = 0.2
    """The probability ratio is clipped to within this distance of 1."""
    clip_high: PositiveFloat | None = None
    """That distance above 1, if it is not `clip`."""
    importance_cap: Annotated[float, Field(ge=1)] | None = 2.0
    """The largest weight that corrects a token for the gap between the sampler and the trainer; `null` for none."""
    kl: NonNegativeFloat = 0.0
    """Weight of the KL penalty towards the starting policy."""
    iterations: PositiveInt = 1
    """Optimiser steps taken on each set of samples."""
    truncated: Literal["keep", "skip"] = "keep"
    """A completion cut off at `max_new_tokens` is trained on with the reward it got, or left out of the loss."""


class Teacher(Section):
    short_for = "name"

    name: FolderOrHubId
    """A hub id, or a folder with a transformers model. It must have the student's vocabulary."""
    revision: Name | None = None
    """Branch, tag or commit on the hub."""
    adapter: FolderOrHubId | None = None
    """A PEFT adapter for it, such as a run's final/."""
    quantize: Literal["none", "nf4", "fp8"] = "none"
    """Stores its weights in fewer bits. `nf4` needs the `bitsandbytes` extra."""
    trust_remote_code: bool = False
    """Allows Python code from its repository to run."""


class Distill(Section):
    short_for = "teacher"

    teacher: Teacher | None = None
    """The model to learn from."""
    on_policy: bool = False
    """Learns on answers that the student samples, instead of on those in the data."""
    divergence: Literal["forward", "reverse", "jsd"] = "forward"
    """The loss: the KL divergence of the teacher from the student, its reverse, or the Jensen-Shannon divergence."""
    temperature: PositiveFloat = 1.0
    """Divides both models' logits, in the loss and in sampling."""
    max_new_tokens: PositiveInt = 256
    """Most tokens in an answer that the student samples."""


class Engine(Section):
    patch: bool = True
    """`false` runs stock transformers, for comparison."""
    cuda_graphs: Literal["auto"] | bool = "auto"
    """Replays the forward and backward pass as a CUDA graph. Changes speed and memory only."""
    share_prefixes: Literal["auto"] | bool = "auto"
    """Computes a prefix that a step's sequences have in common once. `auto` does so where that pays."""
    repeatable: bool = True
    """`false` lets rows of 8,192 tokens or more take a faster attention, whose gradients do not repeat bit for bit."""


class Recipe(Section):
    """A training run. Only `model` and `data.train` are required."""

    model: Model
    """The model to start from: a hub id or a folder, or a mapping."""
    method: Literal["sft", "dpo", "kto", "grpo", "distill"] | OwnMethod = "sft"
    """Learn from examples (`sft`), pairs (`dpo`), labels (`kto`), rewards (`grpo`), a teacher, or by your own loss."""
    data: Data
    """What to train on: a mapping, or just the value of `data.train`."""
    lora: Lora | Literal[False] = Lora()
    """The adapters to train; `false` trains all weights."""
    train: Train = Train()
    """The optimiser, the schedule and the checkpoints."""
    dpo: Dpo = Dpo()
    """Settings of `method: dpo`."""
    kto: Kto = Kto()
    """Settings of `method: kto`."""
    grpo: Grpo = Grpo()
    """Settings of `method: grpo`."""
    distill: Distill = Distill()
    """Settings of `method: distill`."""
    engine: Engine = Engine()
    """The fused layers."""
    output: Path = Path("runs/run")
    """The run folder, relative to the working directory. A recipe file's default is `runs/` and the file's name."""

    @property
    def sources(self) -> list[Source]:
        """Those of the training data and of the held-out data."""
        return self.data.train + (self.data.eval if isinstance(self.data.eval, list) else [])

    @property
    def method_name(self) -> str:
        """The method, without the path of a file that it is in."""
        return self.method.rpartition(":")[2]

    @property
    def best_metric(self) -> str:
        named = self.train.best
        return named if isinstance(named, str) and named != "auto" else self._known_method().best

    def _known_method(self) -> Method:
        """A file's own method has sft's defaults, because opening a stored run must not run code."""
        return METHODS.get(self.method, sft)(self)

    @field_validator("method", mode="before")
    @classmethod
    def _locate_file(cls, name: Any) -> Any:
        return locate_file(name)

    @field_validator("output")
    @classmethod
    def _expand_home(cls, output: Path) -> Path:
        return Path(os.path.expanduser(output))  # noqa: PTH111 (pathlib's raises for a name such as ~draft)

    @field_validator("lora", mode="before")
    @classmethod
    def _switch(cls, lora: Any) -> Any:
        return {"true": {}, "yes": {}, "on": {}, "false": False, "no": False, "off": False}.get(str(lora).lower(), lora)

    @model_validator(mode="after")
    def _agree(self) -> "Recipe":
        if self.model.quantize != "none" and not self.lora:
            raise ValueError("model.quantize: quantized weights are frozen, so it cannot go with `lora: false`")
        if self.model.quantize != "none" and self.lora and self.lora.vision:
            raise ValueError("lora.vision: a quantized model's tower cannot be adapted; remove it or `model.quantize`")
        if self.model.quantize == "fp8" and self.train.parallel == "fsdp":
            raise ValueError("train.parallel: fsdp cannot shard fp8 weights; use ddp, or nf4")
        if self.train.storage == "bfloat16" and (self.lora or self.model.dtype not in ("auto", "bfloat16")):
            raise ValueError("train.storage: bfloat16 goes with `lora: false` and a model that computes in bfloat16")
        if self.train.optimizer == "muon" and self.train.parallel == "fsdp":
            raise ValueError("train.optimizer: muon needs whole matrices, which `parallel: fsdp` splits; use ddp")
        if self.engine.share_prefixes is True and not (self.engine.patch and self.data.packing):
            raise ValueError("engine.share_prefixes: true needs engine.patch and data.packing; set it to auto")
        for key in ("eval_answers", "best", "patience"):
            value = getattr(self.train, key)
            if value and value != "auto" and not self.data.eval:
                raise ValueError(f"train.{key}: it needs held-out rows; set data.eval, for example to 0.05")
        if self.train.patience and not self.train.eval_every:
            raise ValueError("train.patience: it counts evaluations, and train.eval_every is 0")
        method = self._known_method()
        method.check(self)
        if "lr" not in self.train.model_fields_set:
            with_lora, without = method.lr
            self.train = self.train.model_copy(update={"lr": with_lora if self.lora else without})
        if self.train.min_lr > self.train.lr:
            raise ValueError(f"train.min_lr: {self.train.min_lr:g} is above the peak, train.lr, of {self.train.lr:g}")
        return self
