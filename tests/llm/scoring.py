"""Tiny classifiers and reward models, and a plain loop over transformers' own classes, one record at a time."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from torch.nn import functional as F

from tests.llm import tiny
from tests.llm.tiny import sentence

STOCK = transformers.AutoModelForSequenceClassification
NAMES = ["bad", "good", "so-so"]
CLASSES = [{"text": sentence(number), "label": NAMES[number * number % 7 % 3]} for number in range(22)]
NUMBERS = [record | {"label": number / 8 - 1.0} for number, record in enumerate(CLASSES)]
TWO_TEXTS = [record | {"text_pair": sentence(number + 3)} for number, record in enumerate(CLASSES)]
PAIRS = [
    {"prompt": sentence(number), "chosen": " " + sentence(number + 1), "rejected": " " + sentence(number + 3)}
    for number in range(14)
]
PLAINLY = "--optimizer sgd --lr 0.01 --schedule constant --clip-norm 0 --weight-decay 0 --seed 3"
_SIZES = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_BERT = {"intermediate_size": 48, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
ENCODERS = {
    "bert": _BERT,
    "roberta": _BERT | {"type_vocab_size": 1, "max_position_embeddings": 34},
    "deberta-v2": _BERT | {"pooler_hidden_size": 32, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
    "distilbert": {"hidden_dim": 48, "dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0},
    "modernbert": {"intermediate_size": 48, "local_attention": 4, "classifier_pooling": "mean"},
}


def save_base(folder, family, kind=transformers.AutoModelForMaskedLM, **settings):
    """A decoder or an encoder as it is published, with no head for scores unless `kind` has one."""
    if family not in ENCODERS:
        return tiny.save_model(folder, family, **settings)
    torch.manual_seed(0)
    usual = _SIZES | {"pad_token_id": 1, "max_position_embeddings": 32, "initializer_range": 0.2}
    kind.from_config(transformers.AutoConfig.for_model(family, **usual | ENCODERS[family] | settings)).save_pretrained(
        folder
    )
    _word_tokenizer(types=family == "bert").save_pretrained(folder)
    return str(folder)


def _word_tokenizer(types):
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", ",", *sorted({word.strip(",") for word in tiny.WORDS})]
    backend = Tokenizer(models.WordPiece({word: token for token, word in enumerate(words)}, unk_token="[UNK]"))
    backend.normalizer, backend.decoder = normalizers.Lowercase(), decoders.WordPiece()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    special = dict(zip(("unk_token", "pad_token", "cls_token", "sep_token"), words))
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * types]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=inputs, **special)


def objective_of(records):
    return "reward" if "chosen" in records[0] else "classify"


def scores_of(model, tokenizer, records):
    """A row for each record: its logits, or the rewards of its two sides."""

    def alone(*texts):
        return model(**tokenizer(*texts, return_tensors="pt")).logits[0]

    if objective_of(records) == "reward":
        sides = [[alone(record["prompt"] + record[side]) for side in ("chosen", "rejected")] for record in records]
        return torch.stack(list(map(torch.cat, sides)))
    return torch.stack([alone(record["text"], record.get("text_pair")) for record in records])


def metrics(scores, records, names=NAMES):
    if objective_of(records) == "reward":
        margins = scores[:, 0] - scores[:, 1]
        return {"loss": -F.logsigmoid(margins).mean(), "accuracy": (margins > 0).float().mean()}
    labels = [record["label"] for record in records]
    if isinstance(labels[0], float):
        return {"loss": F.mse_loss(scores[:, 0], torch.tensor(labels))}
    wanted = torch.tensor(list(map(names.index, labels)))
    return {"loss": F.cross_entropy(scores, wanted), "accuracy": (scores.argmax(1) == wanted).float().mean()}


def train_plainly(base, records, steps, lora=None, names=NAMES):
    """Each step takes all the records, so that it depends on no order and no packing."""
    torch.manual_seed(3)
    outputs = len(names) if isinstance(records[0].get("label"), str) else 1
    model = STOCK.from_pretrained(base, num_labels=outputs, dtype=torch.float32)
    if lora is not None:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=4, task_type="SEQ_CLS", **lora))
    tokenizer, optimizer = transformers.AutoTokenizer.from_pretrained(base), torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        metrics(scores_of(model, tokenizer, records), records, names)["loss"].backward()
        optimizer.step()
    return (model if lora is None else model.merge_and_unload()).eval().requires_grad_(False), tokenizer


def flags(base, data, records, context=32, pack=True):
    """For a run whose every step takes all the records, and which evaluates on the first nine."""
    from hpcddp.workloads.llm import Llm

    objective, held_out = objective_of(records), data.replace(".jsonl", "-held.jsonl")
    rows = len(Llm(base, data, context=context, holdout=0, pack=pack, objective=objective).dataset())
    return (
        f"--workload llm --objective {objective} --base-model {base} --data {data} --eval-data {held_out} "
        f"--context {context} --global-batch-size {rows} {PLAINLY} {'' if pack else '--no-pack'}"
    )


def write_data(records, folder):
    tiny.write_lines(records[:9], f"{folder}/data-held.jsonl")
    return tiny.write_lines(records, f"{folder}/data.jsonl")


def assert_same_weights(export, plain):
    found, wanted = STOCK.from_pretrained(export).state_dict(), plain.state_dict()
    torch.testing.assert_close(found, dict(wanted), atol=1e-5, rtol=0)
