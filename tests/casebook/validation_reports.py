"""Public reports, most of them about validation and shared GPUs, rebuilt in our own code."""

from tests.casebook.case import Case

SEGMENTER = """
layers = [m for n in (3, 32, 32) for m in (nn.Conv2d(n, 32, 1), nn.ReLU())]
net = nn.Sequential(*layers, nn.Conv2d(32, 150, 1)).cuda()
@torch.no_grad()
def validate(sides):
    net.eval()
    for side in sides: net(torch.zeros(1, 3, side, side).cuda()).shape
"""
CAPTIONS = """
encoder, decoder = mlp(8, 1024), nn.Linear(1024, 9000).cuda()
def validate():
    decoder.eval(); encoder.eval()
    for _ in range(3):
        scores = decoder(encoder(torch.empty(128, 75, 1024, device="cuda")))
        scores_copy = scores.clone()
        loss = scores.log_softmax(-1).sum()
"""
TRANSLATE = """
net = nn.Sequential(mlp(4, 512), nn.Linear(512, 32000).cuda(), nn.LogSoftmax(-1))
class Trainer:
    def validate(self, valid_batch_size):
        with torch.no_grad():
            for _ in range(2): net(torch.empty(valid_batch_size, 100, 512, device="cuda"))
"""
LEARNER = """
class Learner:
    def __init__(self, device): self.model = mlp(14, 4096).eval() if device == "cuda" else None
"""
PREDICT = """
import lightning
class Net(lightning.LightningModule):
    def __init__(self): super().__init__(); self.layer, self.kept = nn.Linear(32, 1 << 16), []
    def predict_step(self, batch, _): self.kept.append(self.layer(batch).to(self.where))
def predict(count, where):
    net.where = where
    lightning.Trainer(accelerator="gpu", logger=False, enable_progress_bar=False).predict(
        net, torch.utils.data.DataLoader(torch.zeros(count, 32), 200))
net = Net()
"""
ATTENTION = """
class Attention(nn.Module):
    def __init__(self): super().__init__(); self.project = nn.Linear(128, 128)
    def forward(self, frames):
        tokens = self.project(frames)
        return torch.empty(32, tokens.shape[1], tokens.shape[1], device="cuda").shape
net = Attention().cuda()
"""
DEPTH = """
net = nn.Sequential(nn.Conv2d(3, 16, 1), nn.Conv2d(16, 3, 1)).cuda()
opt = torch.optim.Adam(net.parameters())
def ssim(x, y): return (x ** 2 + y ** 2 + 1) * (x * y + 2) * (x - y) ** 2
def run_epoch(batch_size):
    for _ in range(2):
        target = torch.empty(batch_size, 3, 640, 640, device="cuda"); pred = net(target)
        loss = sum(ssim(pred * scale, target).mean() for scale in range(4))
        opt.zero_grad(); loss.backward(); opt.step()
"""
SCORES = """
net = mlp(6, 1024)
class Coach:
    def val_one_epoch(self, read):
        total = []
        for _ in range(50): total += [read(net(torch.empty(2048, 1024, device="cuda")).mean())]
"""
SAMPLE = "with torch.no_grad(): net(torch.empty({}, 2048, device='cuda'))"
BACKWARD = """
net = mlp(8, 1024); maps = {}
def explain(n, keep):
    score = net(torch.empty(2048, 1024, device="cuda")).sum()
    score.backward(retain_graph=True); maps[n] = keep(score)
"""

CASES = [
    Case(
        name="one-validation-image-is-too-big",
        after="open-mmlab/mmsegmentation#2108",
        mib=2048,
        cells=f"{SEGMENTER}# %%\nvalidate([400, 500, 1800])",
        cause="too-large",
        says=("already 1", "1800"),
        retry="validate([400, 500, 900])",
    ),
    Case(
        name="validation-builds-a-graph",
        after="sgrvinod/a-PyTorch-Tutorial-to-Image-Captioning#57",
        mib=2560,
        cells=f"{CAPTIONS}# %%\nvalidate()",
        cause=("too-large", "accumulating"),
        says=("no_grad",),
        retry="with torch.no_grad(): validate()",
    ),
    Case(
        name="the-validation-batch-is-larger",
        after="OpenNMT/OpenNMT-py#1089",
        mib=2048,
        cells=f"{TRANSLATE}# %%\nTrainer().validate(96)",
        cause="too-large",
        says=("smaller batch",),
        retry="Trainer().validate({batch:16})",
    ),
    Case(
        name="the-second-learner-of-an-ensemble",
        after="tczhangzhi/torch-text-similarity#1",
        mib=2048,
        cells=f"{LEARNER}learner_1 = Learner('cuda')\n# %%\nlearner_2 = Learner('cuda')",
        cause="variables",
        says=("learner_1",),
        intact="len(learner_1.model) == 28",
    ),
    Case(
        name="predictions-stay-on-the-gpu",
        after="Lightning-AI/pytorch-lightning#10156",
        mib=2048,
        cells=f"{PREDICT}# %%\npredict(8000, 'cuda')",
        cause="accumulating",
        says=("kept", "RAM"),
        retry="predict(2000, 'cpu')",
    ),
    Case(
        name="attention-over-a-whole-video",
        after="NVIDIA/cosmos#47",
        mib=49152,
        cells=f"{ATTENTION}# %%\nwith torch.no_grad(): net(torch.empty(1, 56320, 128).cuda())",
        cause="too-large",
        says=("more than the whole GPU", "already 1"),
        retry="with torch.no_grad(): net(torch.empty(1, 5000, 128).cuda())",
    ),
    Case(
        name="the-loss-runs-out",
        after="nianticlabs/monodepth2#236",
        mib=2048,
        cells=f"{DEPTH}# %%\nrun_epoch(12)",
        cause="too-large",
        says=("smaller batch",),
        retry="run_epoch({batch:3})",
    ),
    Case(
        name="another-program-has-most-of-the-gpu",
        after="phamquiluan/ResidualMaskingNetwork#15",
        mib=11264,
        jobs=(9300,),
        cells=f"net = mlp(20, 2048)\n# %%\n{SAMPLE.format(60_000)}",
        cause="others",
        says=("%gpumem wait",),
    ),
    Case(
        name="a-training-run-beside-a-job",
        after="erikguo/yolov3#4",
        mib=4096,
        jobs=(1700,),
        cells="net = mlp(12, 1024); opt = torch.optim.SGD(net.parameters(), 0.1)\n# %%\n"
        "for _ in range(2):\n"
        "    net(torch.empty(40_000, 1024, device='cuda')).sum().backward(); opt.step()",
        cause="others",
    ),
    Case(
        name="an-interrupted-run-is-started-again",
        after="googlecolab/colabtools#950",
        cells="""
def main(stop):
    net = mlp(10, 1024)
    loss = net(torch.empty(100_000, 1024, device="cuda")).sum()
    if stop: raise KeyboardInterrupt
    loss.backward()
# %% fails
main(True)
# %%
main(False)""",
        cause="earlier-error",
    ),
    Case(
        name="validation-in-a-class-keeps-its-losses",
        after="facebookarchive/loop#57",
        mib=2048,
        cells=f"{SCORES}# %%\nCoach().val_one_epoch(lambda loss: loss)",
        cause="accumulating",
        says=("total", "no_grad"),
        retry="Coach().val_one_epoch(torch.Tensor.item)",
    ),
    Case(
        name="retained-graphs-of-class-activation-maps",
        after="pooya-mohammadi/yolov5-gradcam#27",
        mib=2048,
        cells=f"{BACKWARD}# %%\nfor n in range(40): explain(n, lambda score: score)",
        cause="accumulating",
        says=("maps", "detach"),
        intact="len(maps) > 10",
        retry="for n in range(40): explain(n, torch.Tensor.detach)",
    ),
    Case(
        name="a-copy-of-the-model-for-its-checkpoint",
        after="facebookresearch/pytext#1367",
        mib=2048,
        cells="""
model = mlp(13, 4096); saved = {name: value.cpu() for name, value in model.state_dict().items()}
def load_best(move): model.load_state_dict({name: move(value) for name, value in saved.items()})
# %%
load_best(torch.Tensor.cuda)""",
        cause=("accumulating", "data"),
        says=("RAM",),
        retry="load_best(torch.Tensor.cpu)",
    ),
    Case(
        name="every-pair-of-entities",
        after="gfxdisp/asap#17",
        mib=24576,
        cells="def asap(n): return torch.empty(n * (n - 1) // 2, n, 2400, device='cuda').shape\n"
        "# %%\nasap(200)",
        cause="too-large",
        says=("more than the whole GPU", "pieces"),
        retry="asap(100)",
    ),
    Case(
        name="the-pipeline-is-larger-than-the-card",
        after="CompVis/stable-diffusion#485",
        mib=2048,
        cells="pipe = nn.Sequential(*[nn.Linear(4096, 4096, device='meta') for _ in range(30)])\n"
        "pipe = pipe.to_empty(device='cpu')\n# %%\npipe = pipe.to('cuda')",
        cause="too-large",
        says=("model does not fit", "precision"),
        retry="pipe = pipe.cpu().half().to('cuda')",
    ),
]
