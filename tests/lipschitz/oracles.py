import torch
from torch import nn

from lightning_gendim.functional import suffix_lipschitz


def constant(tail, x):
    return suffix_lipschitz(nn.Sequential(nn.Identity(), tail), x, ["0"])["0"]


def jacobian_norm(tail, x):
    jacobian = torch.autograd.functional.jacobian(lambda z: tail(z.clone()), x)
    return float(torch.linalg.matrix_norm(jacobian.reshape(-1, x.numel()).double(), 2))


def top(weight):
    return float(torch.linalg.svdvals(weight.detach().double())[0])
