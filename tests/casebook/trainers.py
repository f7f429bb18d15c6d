"""PyTorch under transformers' Trainer, PEFT and Lightning."""

from tests.casebook.case import Case

TRAINER = """
import transformers
config = transformers.LlamaConfig(
    vocab_size=8192, hidden_size=1024, intermediate_size=4096, num_hidden_layers=4,
    num_attention_heads=8, attn_implementation="eager", use_cache=False)
model = transformers.LlamaForCausalLM(config)
def make(model, rows):
    ids = torch.zeros(256, dtype=torch.long)
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=rows, max_steps=2, report_to=[], save_strategy="no",
        disable_tqdm=True, dataloader_pin_memory=False)
    data = [{"input_ids": ids, "labels": ids}] * (2 * rows)
    return transformers.Trainer(model, arguments, train_dataset=data)
"""
LIGHTNING = """
import lightning
class Net(lightning.LightningModule):
    def __init__(self, keep=lambda out: None):
        super().__init__()
        layers = [m for _ in range(11) for m in (nn.Linear(4096, 4096), nn.ReLU())]
        self.layers, self.keep, self.outputs = nn.Sequential(*layers), keep, []
    def training_step(self, rows, _):
        out = self.layers(torch.empty(rows, 4096, device=self.device))
        if (kept := self.keep(out)) is not None: self.outputs.append(kept)
        return out.sum()
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
def make(): return lightning.Trainer(
    accelerator="gpu", max_epochs=1, logger=False, enable_checkpointing=False,
    enable_progress_bar=False, enable_model_summary=False)
"""

CASES = [
    Case(
        name="healthy-trainer",
        cells=f"{TRAINER}trainer = make(model, 2)\ntrainer.train();",
        cause=None,
        rows={"model": ("weights", 320), "trainer.optimizer.optimizer": ("optimizer", 640)},
    ),
    Case(
        name="healthy-peft",
        cells=f"""{TRAINER}
import peft
model = peft.get_peft_model(model, peft.LoraConfig(r=256, target_modules=["q_proj", "v_proj"]))
trainer = make(model, 2)
trainer.train();""",
        cause=None,
        rows={"model": ("weights", 336), "trainer.optimizer.optimizer": ("optimizer", 32)},
    ),
    Case(
        name="trainer-too-large",
        cells=f"{TRAINER}\n# %%\ntrainer = make(model, 128)\ntrainer.train();",
        cause="too-large",
        says=("activations", "weights 320 MiB", "smaller batch"),
        retry="trainer = make(model, 16)\ntrainer.train();",
        frees=6000,
        keeps="model.device.type == 'cuda'",
    ),
    Case(
        name="trainer-retry",
        cells=f"""{TRAINER}
# %% fails
trainer = make(model, 128)
trainer.train();
# %%
trainer = make(model, 16)
trainer.train();""",
        cause="earlier-error",
        frees=6000,
        keeps="model.device.type == 'cuda'",
        first="%config GpumemMagics.autofree = False",
    ),
    Case(
        name="lightning-tidies-up-before-the-hint",
        cells=f"{LIGHTNING}net = Net()\n# %%\nmake().fit(net, [50_000])",
        cause="too-large",
        says=("smaller batch",),
        retry="make().fit(net, [10_000])",
        frees=5000,
    ),
    Case(
        name="lightning-keeps-each-steps-output",
        after="Lightning-AI/pytorch-lightning#5735",
        cells=f"""{LIGHTNING}net = Net(keep=lambda out: out.detach())
# %%
make().fit(net, [4000] * 120)""",
        cause="accumulating",
        says=("net.outputs", "RAM"),
        retry="net.keep = lambda out: out[:1].detach().cpu()\nmake().fit(net, [4000] * 120)",
        frees=4000,
    ),
]
