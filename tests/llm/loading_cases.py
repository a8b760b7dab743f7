"""Ways in which people get a model from its files. Run on ranks, it compares each rank's slices with plain ones."""

import copy
import gc
import shutil
import sys
import tempfile
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import hpcddp
from hpcddp.workloads.llm import Llm
from tests.llm.tiny import SIZES


def save_files(root):
    """One folder for each kind of file."""

    def save(name, family="llama", kind=AutoModelForCausalLM, dtype=torch.bfloat16, shard="1GB", **settings):
        torch.manual_seed(0)
        model = kind.from_config(AutoConfig.for_model(family, **SIZES | settings)).to(dtype)
        for buffer in model.buffers():
            buffer.add_(buffer.is_floating_point())
        model.save_pretrained(root / name, max_shard_size=shard)
        return root / name / "model.safetensors"

    save("llama", pad_token_id=2)
    save("sharded", shard="20KB", dtype=torch.float32)
    save("experts", "mixtral", num_local_experts=3)
    save("gpt2", "gpt2", AutoModel, torch.float16)
    save("resnet", "resnet", AutoModel, torch.float32, embedding_size=4, hidden_sizes=[4], depths=[1])
    tied = load_file(save("tied", tie_word_embeddings=True))
    for name, shift in (("tied_twice", 0), ("tied_differing", 1)):
        head = {"lm_head.weight": tied["model.embed_tokens.weight"] + shift}
        save_file(tied | head, save(name, tie_word_embeddings=True))
    file = save("legacy", "bert", AutoModel)
    renamed = {key.replace("Norm.weight", "Norm.gamma"): value + 1 for key, value in load_file(file).items()}
    save_file(renamed, file)
    file = save("pickled")
    torch.save(load_file(file), file.with_name("pytorch_model.bin"))
    file.unlink()
    lora(load(root / "llama"), init_lora_weights=False).save_pretrained(root / "adapter")


def load(folder, kind=AutoModelForCausalLM, **settings):
    return kind.from_pretrained(folder, **{"dtype": torch.float32} | settings)


def lora(model, **settings):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **settings))


def changed(change, folder="llama"):
    def build(root):
        model = load(root / folder)
        with torch.no_grad():
            change(model)
        return model

    return build


def from_removed_folder(root):
    with tempfile.TemporaryDirectory() as folder:
        return load(shutil.copytree(root / "llama", Path(folder) / "copy"))


def scale_and_read(model):
    model.lm_head.weight.mul_(model.model.norm.weight + 1)
    model.largest = model.lm_head.weight.max().item()


def share_data(model):
    own = nn.RMSNorm(32)
    own.weight.data = model.model.norm.weight.add_(1).data
    model.model.norm = own


def write_through_numpy(model):
    model.lm_head.weight.detach().numpy()[3] = 7


def keep_a_copy(model):
    model.start = model.lm_head.weight.detach().clone()
    model.lm_head.weight.zero_()


def saved_again(root):
    with tempfile.TemporaryDirectory() as folder:
        load(root / "llama").save_pretrained(folder)
        return load(folder)


def with_saved_adapter(root):
    return peft.PeftModel.from_pretrained(load(root / "llama"), root / "adapter", is_trainable=True)


CASES = {
    "plain": lambda root: load(root / "llama"),
    "own_dtype": lambda root: load(root / "llama", dtype="auto"),
    "sharded": lambda root: load(root / "sharded", dtype=torch.bfloat16),
    "tied": lambda root: load(root / "tied"),
    "tied_twice": lambda root: load(root / "tied_twice"),
    "tied_differing": lambda root: load(root / "tied_differing"),
    "prefix_added": lambda root: load(root / "gpt2"),
    "prefix_removed": lambda root: load(root / "llama", AutoModel),
    "legacy_keys": lambda root: load(root / "legacy", AutoModel),
    "buffers": lambda root: load(root / "resnet", AutoModel),
    "placed": lambda root: load(root / "llama", device_map="cpu").to("cpu"),
    "tried_once": changed(lambda model: model(torch.arange(4)[None]).logits.sum().item()),
    "half": lambda root: load(root / "llama").half(),
    "deep_copy": lambda root: copy.deepcopy(load(root / "llama")),
    "new_head": lambda root: load(root / "llama", AutoModelForSequenceClassification, num_labels=3),
    "other_shape": lambda root: load(root / "llama", vocab_size=330, ignore_mismatched_sizes=True),
    "lora": lambda root: lora(load(root / "llama"), modules_to_save=["lm_head"]),
    "saved_adapter": with_saved_adapter,
    "adapter_folder": lambda root: load(root / "adapter"),
    "dora": lambda root: lora(load(root / "llama"), use_dora=True),
    "experts": lambda root: load(root / "experts"),
    "rounded": lambda root: load(root / "sharded").half().float(),
    "scaled": changed(lambda model: [weight.data.mul_(0.5) for weight in model.parameters()]),
    "redrawn_rows": changed(lambda model: model.lm_head.weight[5:40].normal_()),
    "shared_data": changed(share_data),
    "kept_copy": changed(keep_a_copy),
    "from_scratch": lambda root: Llm(str(root / "llama"), from_scratch=True).model(),
    "from_scratch_tied": lambda root: Llm(str(root / "gpt2"), from_scratch=True).model(),
    "pissa": lambda root: lora(load(root / "llama"), init_lora_weights="pissa"),
    "merged": lambda root: with_saved_adapter(root).merge_and_unload(),
    "saved_again": saved_again,
    "resized": changed(lambda model: model.resize_token_embeddings(330), "tied"),
    "noised": changed(lambda model: [weight.add_(torch.randn_like(weight)) for weight in model.parameters()]),
    "changed_and_read": changed(scale_and_read),
    "numpy": changed(write_through_numpy),
    "pickled": lambda root: load(root / "pickled"),
    "removed_folder": from_removed_folder,
}


def plain_model(case, root):
    torch.manual_seed(1)
    return CASES[case](root)


def check_on_ranks(world, root, case, strategy):
    def build():
        model = CASES[case](root)
        if case == "own_dtype" and world.rank == 0:
            model.lm_head.weight.data.add_(1)  # rank 0's weights count, whatever the others would read
        return model

    def layers(model):
        return [model.model.embed_tokens, *model.model.layers, model.model.norm, model.lm_head]

    expected = plain_model(case, root).state_dict()
    if case == "own_dtype":
        expected["lm_head.weight"] += 1
    torch.manual_seed(1 + world.rank)
    model = hpcddp.parallelize(
        world,
        build,
        loss=nn.MSELoss(),
        optimizer=lambda model: torch.optim.SGD(model.parameters()),
        strategy="ddp" if strategy == "tensor" else strategy,
        tensor_parallel=2 if strategy == "tensor" else 1,
        layers=layers,
    ).parallel
    for piece in model.weights() + model.buffers():
        assert piece.name not in expected or torch.equal(piece.host(), piece.cut(expected[piece.name])), (
            case,
            piece.name,
        )
    if world.rank == 1:
        print(f"{case} under {strategy}: {len(model.sources)} stored", flush=True)


if __name__ == "__main__":
    gc.freeze()
    with hpcddp.init() as job:
        for argument in sys.argv[2:]:
            check_on_ranks(job, Path(sys.argv[1]), *argument.split(":"))
