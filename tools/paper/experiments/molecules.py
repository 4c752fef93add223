"""QM9's molecules, and a PaiNN that sums its atoms' features. schnetpack needs Python 3.12."""

import ast
from pathlib import Path

import numpy as np
import torch
from schnetpack import properties
from schnetpack.nn import BesselRBF, CosineCutoff
from schnetpack.representation import PaiNN
from scipy.constants import physical_constants
from torch import Tensor, nn

ELEMENTS = {"H": 1, "C": 6, "N": 7, "O": 8, "F": 9}
CUTOFF, _MOST_ATOMS = 5.0, 29


def read_qm9(cache: Path) -> tuple[Tensor, Tensor, Tensor]:
    """Atomic numbers (N×29, padded with 0), positions in Å (N×29×3), and U₀ in eV."""
    if not cache.exists():
        # Only the first run needs this 100 MB package.
        import qm9pack

        table = qm9pack.get_data("qm9")
        numbers = np.zeros((len(table), _MOST_ATOMS), np.uint8)
        positions = np.zeros((len(table), _MOST_ATOMS, 3), np.float32)
        for row, (symbols, coordinates) in enumerate(zip(table["Elements"], table["XYZ_Ang"], strict=True)):
            atoms = [ELEMENTS[symbol] for symbol in symbols if symbol.isalpha()]
            numbers[row, : len(atoms)], positions[row, : len(atoms)] = atoms, ast.literal_eval(coordinates)
        energies = table["InternalEnergy_0K_au"].to_numpy() * physical_constants["Hartree energy in eV"][0]
        cache.parent.mkdir(parents=True, exist_ok=True)
        with cache.with_suffix(".part").open("wb") as file:
            np.savez_compressed(file, numbers=numbers, positions=positions, energies=energies)
        cache.with_suffix(".part").replace(cache)
    with np.load(cache) as saved:
        columns = {name: torch.from_numpy(values) for name, values in saved.items()}
    return columns["numbers"].long(), columns["positions"], columns["energies"]


def beyond_elements(numbers: Tensor, energies: Tensor, training_rows: Tensor) -> Tensor:
    """The energies, less one amount for each atom of each element, fitted on the training molecules."""
    counts = (numbers[..., None] == torch.tensor(list(ELEMENTS.values()))).sum(1).double()
    amounts = torch.linalg.lstsq(counts[training_rows], energies[training_rows, None], driver="gelsd").solution
    return (energies[:, None] - counts @ amounts).float()


class SummedPaiNN(nn.Module):
    """The readout of figure 6b: a layer on each atom, and then the sum over the molecule."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.painn = PaiNN(width, 3, BesselRBF(20, CUTOFF), CosineCutoff(CUTOFF))
        self.atomwise = nn.Sequential(nn.Linear(width, width), nn.SiLU())

    def forward(self, molecules: tuple[Tensor, Tensor]) -> Tensor:
        numbers, positions = molecules
        is_atom, offsets = numbers > 0, positions[:, None] - positions[:, :, None]
        distances = offsets.norm(dim=-1)
        is_pair = is_atom[:, None] & is_atom[:, :, None] & (distances > 0) & (distances < CUTOFF)
        (molecule, first, second), atoms = is_pair.nonzero().T, is_atom.nonzero(as_tuple=True)
        index = is_atom.flatten().cumsum(0).view_as(is_atom) - 1
        inputs = {
            properties.Z: numbers[atoms],
            properties.Rij: offsets[molecule, first, second],
            properties.idx_i: index[molecule, first],
            properties.idx_j: index[molecule, second],
        }
        for values in inputs.values():
            # Every batch has other counts of atoms and pairs, and should not be compiled again.
            torch._dynamo.maybe_mark_dynamic(values, 0)
        features = self.atomwise(self.painn(inputs)["scalar_representation"])
        return features.new_zeros(len(numbers), features.shape[1]).index_add(0, atoms[0], features)
