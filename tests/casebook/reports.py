"""Public reports, rebuilt at a small scale in our own code."""

from tests.casebook.case import Case

RECURRENT = """
cell = nn.RNNCell(64, 2048).cuda(); opt = torch.optim.SGD(cell.parameters(), 0.1)
def train(carry):
    hidden = torch.zeros(4096, 2048, device="cuda")
    for _ in range(30):
        hidden = carry(hidden)
        for _ in range(4): hidden = cell(torch.empty(4096, 64, device="cuda"), hidden)
        opt.zero_grad(); hidden.sum().backward(retain_graph=True)
"""
VALIDATION = """
net = mlp(8, 1024)
def validate():
    net.eval(); losses = []
    for _ in range(30):
        out = net(torch.empty(4096, 1024, device="cuda"))
        losses.append(nn.functional.l1_loss(out, torch.empty_like(out)){})
    return sum(losses) / len(losses)
"""
AVERAGE = """
torch.save({"model": mlp(6, 2048).state_dict()}, "step.pt")
def average(paths, where):
    loaded = []
    for path in paths:
        checkpoint = torch.load(path, map_location=where)
        loaded.append(checkpoint["model"])
    return len(loaded)
"""
BAG = """
embed, attend = nn.Linear(768, 256).cuda(), nn.MultiheadAttention(256, 4, batch_first=True).cuda()
class Slide(nn.Module):
    def __init__(self): super().__init__(); self.embed, self.attend = embed, attend
    def forward(self, bag): x = self.embed(bag); return self.attend(x, x, x)[0].mean(1)
net = Slide()
def deploy(tiles):
    with torch.no_grad(): net(torch.empty(1, tiles, 768, device="cuda"))
"""
STUDY = """
class Trial:
    def __init__(self, net): self.net, self.me = net, self
def objective():
    trial = Trial(mlp(6, 2048)); opt = torch.optim.Adam(trial.net.parameters()); trial.opt = opt
    trial.net(torch.empty(64, 2048, device="cuda")).sum().backward(); opt.step()
    return 0.5
import gc; gc.collect(); gc.set_threshold(1_000_000)
"""
TAGGER = """
import transformers as hf
def tagger():
    config = hf.BertConfig(vocab_size=60000, hidden_size=768, num_hidden_layers=3)
    rows = [dict(input_ids=[5] * 32, labels=[1] * 32)] * 8
    settings = hf.TrainingArguments(
        "out", max_steps=2, report_to=[], save_strategy="no", disable_tqdm=True)
    return hf.Trainer(hf.BertForTokenClassification(config), settings, train_dataset=rows)
"""
FOLD = """
import keras
def run_fold():
    model = keras.Sequential([keras.Input((8192,))] + [
        keras.layers.Dense(8192, kernel_initializer="ones") for _ in range(3)])
    return model.count_params()
"""
REPLAY = """
import collections
Step = collections.namedtuple("Step", "state action")
class Buffer:
    def __init__(self): self.steps = collections.deque(maxlen=100_000)
    def push(self, *step): self.steps.append(Step(*step))
class Agent:
    def __init__(self): self.q, self.buffer = mlp(2, 512), Buffer()
    def act(self, frame, store): self.buffer.push(frame.to(store), 1)
agent = Agent()
"""
METRIC = """
class Auroc(nn.Module):
    def __init__(self): super().__init__(); self.preds = []
    def forward(self, scores): self.preds.append(scores)
net, auroc = mlp(8, 1024), Auroc()
"""
SEQUENCES = """
class Sequences(torch.utils.data.Dataset):
    def __init__(self, count, device):
        self.codes = torch.empty(count, 500, 256).to(device)
        self.masks = torch.empty(count, 500, 256).to(device)
"""

CASES = [
    Case(
        name="a-hidden-state-is-carried-with-its-graph",
        after="pytorch/pytorch#2198",
        mib=2048,
        cells=f"{RECURRENT}# %%\ntrain(lambda hidden: hidden)",
        cause="accumulating",
        says=("hidden", "detach"),
        retry="train(torch.Tensor.detach)",
    ),
    Case(
        name="validation-keeps-each-loss",
        after="catalyst-team/catalyst#143",
        mib=2048,
        cells=f"{VALIDATION.format('')}# %%\nvalidate();",
        cause="accumulating",
        says=("losses", "no_grad"),
        retry=f"{VALIDATION.format('.item()')}validate();",
    ),
    Case(
        name="a-checkpoint-stays-after-it-is-loaded",
        after="rosinality/stylegan2-pytorch#36",
        mib=2048,
        cells="""
net = mlp(8, 4096).requires_grad_(False); torch.save({"g": net.state_dict()}, "last.pt")
# %%
ckpt = torch.load("last.pt"); net.load_state_dict(ckpt["g"]);
# %%
net(torch.empty(14_000, 4096, device="cuda"));""",
        cause="variables",
        says=("ckpt",),
        intact="len(ckpt['g']) == 16",
    ),
    Case(
        name="the-validation-set-is-one-batch",
        after="FelixOpolka/STGCN-PyTorch#7",
        mib=2048,
        cells="""
net, val_input = mlp(4, 256), torch.zeros(3000, 200, 256)
# %%
with torch.no_grad():
    val_input = val_input.to("cuda")
    out = net(val_input)""",
        cause=("too-large", "data"),
        says=("batch",),
        retry="with torch.no_grad(): out = net(val_input[:{batch:100}].cuda())",
    ),
    Case(
        name="checkpoints-are-averaged",
        after="OpenNMT/OpenNMT-py#1852",
        mib=2048,
        cells=f"{AVERAGE}# %%\naverage(['step.pt'] * 18, None);",
        cause="accumulating",
        says=("loaded", "RAM"),
        retry="average(['step.pt'] * 18, 'cpu');",
    ),
    Case(
        name="one-slide-has-too-many-tiles",
        after="KatherLab/STAMP#78",
        cells=f"{BAG}# %%\ndeploy(40_000)",
        cause="too-large",
        says=("already 1",),
        retry="deploy(4000)",
    ),
    Case(
        name="earlier-trials-wait-for-the-collector",
        after="optuna/optuna#5931",
        mib=2048,
        cells=f"{STUDY}# %%\nscores = [objective() for _ in range(8)]",
        cause="variables",
        says=("gc.collect()",),
        retry="scores = [(gc.collect(), objective()) for _ in range(8)]",
    ),
    Case(
        name="a-chapter-trains-several-models",
        after="nlp-with-transformers/notebooks#26",
        mib=2304,
        cells=f"{TAGGER}german = tagger(); german.train();\n"
        "# %%\nfrench = tagger(); french.train();",
        cause="variables",
        says=("german",),
        intact="german.optimizer.state",
    ),
    Case(
        name="the-loading-cell-is-run-again",
        after="marimo-team/marimo#806",
        mib=2048,
        cells="""
class Pipeline:
    def __init__(self): self.model = mlp(14, 4096).eval()
pipe = Pipeline()
# %%
import json
pipe = Pipeline()""",
        cause="variables",
        says=("pipe",),
        intact="len(pipe.model) == 28",
    ),
    Case(
        name="a-matrix-of-all-pairs",
        after="Xuanmeng-Zhang/gnn-re-ranking#2",
        mib=11264,
        cells="""
features = torch.empty(93820, 256, device="cuda")
def rerank(queries): return torch.mm(queries, features.t()).shape
# %%
rerank(features)""",
        cause="too-large",
        says=("32.8 GiB",),
        never=("smaller batch",),
        retry="rerank(features[:4000])",
    ),
    Case(
        name="each-fold-builds-its-model-in-a-function",
        after="tensorflow/datasets#2696",
        framework="tensorflow",
        mib=4096,
        cells=f"{FOLD}# %%\nfor fold in range(10): run_fold()",
        cause="library",
        says=("clear_session()",),
        retry="for fold in range(10): {remedy}; run_fold()",
    ),
    Case(
        name="features-are-joined-with-their-graphs",
        after="pytorch/pytorch#2302",
        mib=2048,
        cells="""
net = mlp(8, 1024).eval()
def features(): return net(torch.empty(1, 2048, 1024, device="cuda")).mean(1)
# %%
found = features()
for _ in range(60): found = torch.cat((found, features()))""",
        cause="accumulating",
        says=("found", "detach"),
        retry="for _ in range(60): found = torch.cat((found, features().detach()))",
    ),
    Case(
        name="a-replay-buffer",
        after="cpnota/autonomous-learning-library#144",
        mib=2048,
        cells=f"{REPLAY}# %%\nfor _ in range(900): agent.act(gpu(2), 'cuda')",
        cause="accumulating",
        says=("agent.buffer", "RAM"),
        intact="len(agent.buffer.steps) > 600",
        retry="for _ in range(200): agent.act(gpu(2), 'cpu')",
    ),
    Case(
        name="a-metric-stores-predictions-with-their-graphs",
        after="Lightning-AI/torchmetrics#1461",
        mib=2048,
        cells=f"{METRIC}# %%\n"
        "for _ in range(30): auroc(net(torch.empty(4096, 1024, device='cuda')).mean(1))",
        cause="accumulating",
        says=("auroc", "detach"),
        intact="len(auroc.preds) > 5",
        retry="for _ in range(30): "
        "auroc(net(torch.empty(4096, 1024, device='cuda')).mean(1).detach())",
    ),
    Case(
        name="a-data-set-moves-itself",
        after="matsengrp/netam#119",
        mib=2048,
        cells=f"{SEQUENCES}# %%\ntrain = Sequences(2000, 'cuda')",
        cause="data",
        says=("RAM",),
        retry="train = Sequences(2000, 'cpu')",
    ),
]
