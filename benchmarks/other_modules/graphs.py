"""PyTorch Geometric, with steps in the style of its Lightning examples."""

from functools import partial

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCN, GIN, MLP, GraphSAGE, global_add_pool
from torchmetrics import Accuracy

from benchmarks.other_modules.fitting import Case, Own, fit
from lightning_gendim import GeneralizationMonitor

FEATURES, CLASSES, WIDTH = 8, 3, 16


class Classifier(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.accuracy = Accuracy(task="multiclass", num_classes=CLASSES)

    def pairs(self, data: Data, split: str) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def training_step(self, data: Data) -> Tensor:
        return F.cross_entropy(*self.pairs(data, "train"))

    def validation_step(self, data: Data) -> None:
        logits, labels = self.pairs(data, "val")
        self.accuracy(logits.softmax(dim=-1), labels)
        self.log("accuracy", self.accuracy, batch_size=len(labels))
        self.log("loss", F.cross_entropy(logits, labels), batch_size=len(labels))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


class OfGraphs(Classifier):
    def __init__(self) -> None:
        super().__init__()
        self.gnn = GIN(FEATURES, WIDTH, num_layers=2, dropout=0.1, jk="cat")
        self.classifier = MLP([WIDTH, WIDTH, CLASSES], norm="batch_norm", dropout=0.1)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        return self.classifier(global_add_pool(self.gnn(x, edge_index), batch))

    def pairs(self, data: Data, split: str) -> tuple[Tensor, Tensor]:
        return self(data.x, data.edge_index, data.batch), data.y


class OfMaskedNodes(Classifier):
    def __init__(self) -> None:
        super().__init__()
        self.gnn = GCN(FEATURES, WIDTH, num_layers=3, out_channels=CLASSES)

    def pairs(self, data: Data, split: str) -> tuple[Tensor, Tensor]:
        mask = data[f"{split}_mask"]
        return self.gnn(data.x, data.edge_index)[mask], data.y[mask]


class OfAllNodes(Classifier):
    def __init__(self) -> None:
        super().__init__()
        self.gnn = GraphSAGE(FEATURES, WIDTH, num_layers=3, out_channels=CLASSES)

    def pairs(self, data: Data, split: str) -> tuple[Tensor, Tensor]:
        return self.gnn(data.x, data.edge_index), data.y


def graph(nodes: int, labels: int) -> Data:
    """Each node's features hint at its own label, or at the graph's if there is just one."""
    y = torch.randint(CLASSES, (labels,))
    x = torch.randn(nodes, FEATURES) + F.one_hot(y, FEATURES)
    return Data(x=x, edge_index=torch.randint(nodes, (2, 2 * nodes)), y=y)


def many_graphs(monitor: GeneralizationMonitor, by_node: bool) -> Own:
    graphs = [graph(size, size if by_node else 1) for size in torch.randint(6, 15, (300,)).tolist()]
    train, held_out = DataLoader(graphs[:150], 32, shuffle=True), DataLoader(graphs[150:], 32)
    logged = fit(monitor, OfAllNodes() if by_node else OfGraphs(), train, held_out)
    return Own(150, 1 - logged["accuracy"], logged["loss"])


def one_graph(monitor: GeneralizationMonitor) -> Own:
    data = graph(600, 600)
    data.train_mask, data.val_mask = torch.arange(600) % 3 == 0, torch.arange(600) % 3 == 1
    logged = fit(monitor, OfMaskedNodes(), DataLoader([data]), DataLoader([data]))
    return Own(int(data.val_mask.sum()), 1 - logged["accuracy"], logged["loss"])


CASES: dict[str, Case] = {
    "graphs": partial(many_graphs, by_node=False),
    "nodes-of-one-graph": one_graph,
    "nodes-of-many-graphs": partial(many_graphs, by_node=True),
}
