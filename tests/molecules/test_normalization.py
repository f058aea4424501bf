import pytest
from rdkit import Chem, rdBase
from rdkit.Chem import rdDepictor, rdDistGeom

from qcflow.errors import RejectedMoleculeError
from qcflow.molecules.checking import check_rows
from qcflow.molecules.identity import canonicalize_smiles
from qcflow.molecules.reading import read_rows
from qcflow.recipe import Recipe

BODIPY = "F[B-]1(F)n2cccc2C=C2C=CC=[N+]21"
QUINOLINATE = "Oc1cccc2cccnc12"
EQUIVALENT_SMILES = {
    "benzothiadiazole": ["c1ccc2nsnc2c1", "C1=CC2=C(C=C1)N=S=N2", "C1=CC2=C(C=C1)N=[S+][N-]2"],
    "benzoselenadiazole": ["Fc1ccc2n[se]nc2c1", "Fc1ccc2N=[Se]=Nc2c1"],
    "benzotelluradiazole": ["c1ccc2n[te]nc2c1", "c1ccc2N=[Te]=Nc2c1"],
    "naphthobisthiadiazole": ["c1cc2c(ccc3nsnc32)c2nsnc12", "c1cc2c(ccc3N=S=Nc32)c2N=S=Nc12"],
    "two thiadiazoles": ["C(=C/c1cnsn1)\\c1cccc2nsnc12", "C(=C/C1=CN=S=N1)\\c1cccc2N=S=Nc12"],
    "no classical form": ["c1c2nsnc2cc2N=[Se]=Nc12", "c1c2N=S=Nc2cc2n[se]nc12"],
    "thienothiadiazole": ["c1scc2N=S=Nc12", "C1=S=Cc2nsnc12"],
    "isothianaphthene": ["c1ccc2cscc2c1", "c1ccc2C=S=Cc2c1"],
    "phosphorus ylide": ["C=P(C)(C)C", "C[P+](C)(C)[CH2-]"],
    "sulfilimine": ["CN=S(C)C", "C[S+](C)[N-]C"],
    "iodosyl": ["O=Ic1ccccc1", "[O-][I+]c1ccccc1"],
    "sulfoxide": ["CS(C)=O", "CS(C)->O"],
    "amine oxide": ["C[N+](C)(C)[O-]", "CN(C)(C)->O"],
    "amine borane": ["[BH3-][N+](C)(C)C", "CN(C)(C)->[BH3]", "CN(C)(C)->B"],
    "trithiapentalene": ["C1=CC2=S(S1)SC=C2", "S=C/C=C1/C=CSS1", "S=CC=C1C=CSS1"],
    "methyltrithiapentalene": ["CC1=CC2=S(S1)SC=C2", "S=C(C)/C=C1/C=CSS1", "S=C/C=C1/C=C(C)SS1"],
    "oxadithiapentalene": ["O=C/C=C1/C=CSS1", "C1=CC2=S(O1)SC=C2", "S=C/C=C1/C=COS1"],
    "biphenylene": ["c1ccc2c(c1)-c1ccccc1-2", "C1=CC2=C3C=CC=CC3=C2C=C1"],
    "dibenzopentalene": ["C1=C2C(=Cc3ccccc32)c2ccccc21", "C1=c2ccccc2=C2C=c3ccccc3=C12"],
    "indenofluorene": ["C1=c2cc3c(cc2-c2ccccc21)=Cc1ccccc1-3", "C1=c2ccccc2=c2cc3c(cc21)=c1ccccc1=C3"],
    "pyridone": ["Cn1ccccc1=O", "C[n+]1ccccc1[O-]"],
    "merocyanine": ["C/C=C/N1C=CC(=C2C=CC(=O)C=C2)C=C1", "C/C=C/[n+]1ccc(cc1)-c1ccc([O-])cc1"],
    "tropone": ["O=c1cccccc1", "[O-]c1cc[cH+]ccc1"],
    "two zwitterions": ["CN(C)C(=O)CC(=S)N", "C[N+](C)=C([O-])CC([S-])=[NH2+]"],
    "BODIPY": [BODIPY, "FB(F)n1cccc1C=C1C=CC=N1", "FB1(F)n2cccc2C=C2C=CC=N->12", "FB1(F)n2cccc2C=C2C=CC=N12"],
    "styryl BODIPY": [
        "F[B-]1(F)n2c(/C=C/C)ccc2C(c2ccccc2F)=C2C=CC=[N+]21",
        "F[B-]1(F)n2cccc2C(c2ccccc2F)=C2C=CC(/C=C/C)=[N+]21",
        "FB(F)n1cccc1C(c1ccccc1F)=C1C=CC(/C=C/C)=N1",
    ],
    "boron diketonate": ["F[B-]1(F)OC(C)=CC=[O+]1", "F[B-]1(F)OC=CC(C)=[O+]1", "FB(F)O/C=C\\C(C)=O"],
    "Liq": [
        f"[Li]{QUINOLINATE}",
        "[Li]1Oc2cccc3cccn->1c23",
        "[Li-]1Oc2cccc3ccc[n+]1c23",
        "[Li+].[O-]c1cccc2cccnc12",
    ],
    "Alq3": [
        f"[Al]({QUINOLINATE})({QUINOLINATE}){QUINOLINATE}",
        "[Al]123(<-n4cccc5cccc(O1)c54)(<-n4cccc5cccc(O2)c54)<-n4cccc5cccc(O3)c54",
        "[Al-3]123([n+]4cccc5cccc(O1)c54)([n+]4cccc5cccc(O2)c54)[n+]4cccc5cccc(O3)c54",
        "[Al+3]" + ".[O-]c1cccc2cccnc12" * 3,
    ],
    "zinc methylporphine": [
        "CC1=CC2=CC3=CC=C4C=C5C=CC(=N5)C=C5C=CC(=CC1=N2)N5[Zn]N34",
        "C1=CC2=CC3=C(C)C=C4C=C5C=CC(=N5)C=C5C=CC(=CC1=N2)N5[Zn]N34",
        "CC1=CC2=CC3=CC=C4C=C5C=CC6=N5->[Zn]5(N34)<-N2=C1C=C1C=CC(=C6)N15",
        "CC1=CC2=CC3=CC=C4C=C5C=CC6=[N+]5[Zn-2]5(N34)[N+]2=C1C=C1C=CC(=C6)N15",
        "CC1=CC2=CC3=CC=C4C=C5C=CC6=N5->[Zn@SP1]5(N34)<-N2=C1C=C1C=CC(=C6)N15",
        "Cc1cc2cc3ccc(cc4ccc(cc5ccc(cc1n2)[n-]5)n4)[n-]3.[Zn+2]",
    ],
    "silicon porphine": [
        "C1=CC2=CC3=CC=C4C=C5C=CC(=N5)C=C5C=CC(=CC1=N2)N5[Si](Cl)(Cl)N34",
        "Cl[Si-2]123(Cl)n4c5ccc4C=c4ccc(n41)=CC1=[N+]2C(=CC2=[N+]3C(=C5)C=C2)C=C1",
    ],
    "amine in a macrocycle": ["CC1=CC2=CC3=CCNC4C=C5C=CC(=N5)C=C5C=CC(=CC1=N2)N5[Zn]N34"],
    "two centres competing for one donor": ["C1=CC2=CC3=CC[Sn]C4C=C5C=CC(=N5)C=C5C=CC(=CC1=N2)N5[Pb]N34"],
    "subphthalocyanine": [
        "ClB1n2c3N=C4N=C(N=c5n1c(=Nc2c1ccccc31)c1ccccc51)c1ccccc41",
        "Cl[B-]16n2c3N=C4[N+]6=C(N=c5n1c(=Nc2c1ccccc31)c1ccccc51)c1ccccc41",
    ],
    "BODIPY dimer": [
        "F[B-]1(F)n2cccc2C=C2C=CC(c3ccc4C=C5C=CC=[N+]5[B-](F)(F)n34)=[N+]21",
        "F[B-]1(F)n2cccc2C=C2C=CC(C3=[N+]4C(C=C3)=Cc3cccn3[B-]4(F)F)=[N+]21",
    ],
    "platinum chelate": ["Cl[Pt]1(Cl)<-n2ccccc2-c2ccccn->12", "Cl[Pt-2]1(Cl)[n+]2ccccc2-c2cccc[n+]12"],
}


@pytest.mark.parametrize("name", EQUIVALENT_SMILES)
def test_equivalent_representations_share_canonical_smiles(name):
    (canonical_smiles,) = {canonicalize_smiles(smiles_form) for smiles_form in EQUIVALENT_SMILES[name]}
    assert canonicalize_smiles(canonical_smiles) == canonical_smiles
    with rdBase.BlockLogs():
        mols = [mol for mol in map(Chem.MolFromSmiles, EQUIVALENT_SMILES[name]) if mol]
    for mol in mols:
        for random_smiles in Chem.MolToRandomSmilesVect(mol, 4, randomSeed=1):
            assert canonicalize_smiles(random_smiles) == canonical_smiles


@pytest.mark.parametrize(
    "smiles",
    [
        BODIPY,
        "c1ccc2nsnc2c1",
        "c1c2nsnc2cc2N=S=Nc12",
        "CN=S=NC",
        f"[Li]{QUINOLINATE}",
        "OB(O)c1ccccc1C=O",
        "[O-][n+]1cc[n+]([O-])cc1",
        "C[n+]1cccc([O-])c1",
        "CN(C)c1ccc(cc1)C1=C([O-])C(=C2C=CC(=[N+](C)C)C=C2)C1=O",
        "C1=c2cc3c(cc2-c2ccccc21)=Cc1ccccc1-3",
    ],
)
def test_conventional_representation_is_unchanged(smiles):
    assert canonicalize_smiles(smiles) == Chem.CanonSmiles(smiles)


def test_zwitterion_keeps_specified_double_bond():
    isomers = ["C[n+]1ccc(/C=C/c2ccc([O-])cc2)cc1", "C[n+]1ccc(/C=C\\c2ccc([O-])cc2)cc1"]
    assert list(map(canonicalize_smiles, isomers)) == list(map(Chem.CanonSmiles, isomers))


def test_isomers_without_ring_closure_remain_distinct():
    isomers = ["S=C/C=C1/C=CSS1", "S=C/C=C1\\C=CSS1", "FB(F)O/C=C\\C=O", "FB(F)O/C=C/C=O"]
    assert len(set(map(canonicalize_smiles, isomers))) == len(isomers)


@pytest.mark.parametrize(
    ("smiles", "stereo_element"),
    [
        ("C/C=C=C=C/C", "E or Z at the cumulene C2-C3-C4-C5"),
        ("C/C=C=C=C\\C", "E or Z at the cumulene"),
        ("C/C(F)=C=C=C=C=C(/C)Cl", "E or Z at the cumulene"),
        ("O=C/C=C=C=C/C=O", "E or Z at the cumulene"),
        ("CC=[C@]=CC", "axial chirality of the allene"),
        ("CC=[C@AL1]=CC", "axial chirality of the allene"),
        ("Cc1cccc(Cl)c1-c1c(C)cccc1Cl |wU:7.6|", "atropisomer about the bond C8-C9"),
        ("[NH3]->[Pt@SP1](<-[NH3])(Cl)Cl", "square-planar"),
        ("[Ir@OH1]123(<-n4ccccc4-c4ccccc14)(<-n4ccccc4-c4ccccc24)<-n4ccccc4-c4ccccc34", "octahedral"),
    ],
)
def test_unsupported_stereo_rejection_names_stereo_element(smiles, stereo_element):
    with pytest.raises(RejectedMoleculeError, match=stereo_element):
        canonicalize_smiles(smiles)


@pytest.mark.parametrize(
    ("marked_smiles", "unmarked_smiles"),
    [
        ("C/C(C)=C=C=C/C", "CC(C)=C=C=CC"),
        ("CC(C)=[C@]=CC", "CC(C)=C=CC"),
        ("F[S@OH1](F)(F)(F)(F)C", "FS(F)(F)(F)(F)C"),
        ("C/C=C/C=C=C=C/C=C/C", "C/C=C(\\[H])C=C=C=CC(/[H])=C/C"),
    ],
)
def test_stereo_marks_on_non_stereogenic_elements_are_accepted(marked_smiles, unmarked_smiles):
    assert canonicalize_smiles(marked_smiles) == canonicalize_smiles(unmarked_smiles)


@pytest.mark.parametrize(
    "smiles",
    [
        "c1ccc2O[Sn]Oc2c1",
        "Cl[Ge]Cl",
        "C[Pb]C",
        "CN1C=CN(C)[Si]1",
        "[In]Cl",
        "CN1C=CN(C)[C]1",
        "N->[Sn](Cl)Cl",
    ],
)
def test_low_valent_singlet_is_accepted(smiles):
    canonical_smiles = canonicalize_smiles(smiles)
    assert canonicalize_smiles(canonical_smiles) == canonical_smiles


@pytest.mark.parametrize(
    "smiles", ["C[Sn](C)C", "C[Ge](C)[CH2]", "[CH2][Sn]C[CH2]", "C[In]C", "C[P]", "[Sn]C"]
)
def test_heavy_element_radical_is_rejected(smiles):
    with pytest.raises(RejectedMoleculeError, match="radical"):
        canonicalize_smiles(smiles)


@pytest.mark.parametrize("smiles", ["[Li+].CC(=O)[O-]", "[Na+].[O-]c1cccc2cccnc12", "[Zn+2].[Cl-].[Cl-]"])
def test_salt_is_not_converted_to_chelate(smiles):
    with pytest.raises(RejectedMoleculeError, match="salt"):
        canonicalize_smiles(smiles)


def check_sdf(path, mol):
    path.write_text(Chem.MolToMolBlock(mol) + "$$$$\n")
    (validation,) = check_rows(read_rows(path), Recipe())
    return validation


@pytest.mark.parametrize(
    ("smiles", "is_3d", "stereo_element"),
    [
        ("Cc1cccc(Cl)c1-c1c(C)cccc1Cl |wU:7.6|", False, "atropisomer"),
        ("CC=C=C=CC", False, "cumulene"),
        ("CC=C=CC", True, "allene"),
    ],
)
def test_sdf_record_with_unsupported_stereo_is_rejected(tmp_path, smiles, is_3d, stereo_element):
    mol = Chem.MolFromSmiles(smiles)
    if is_3d:
        mol = Chem.AddHs(mol)
        rdDistGeom.EmbedMolecule(mol, randomSeed=1)
    else:
        rdDepictor.Compute2DCoords(mol)
    assert stereo_element in check_sdf(tmp_path / "input.sdf", mol).reason


@pytest.mark.parametrize(
    "smiles", ["CC=C=CC", "FB1(F)N2C=CC=C2C=C2C=CC=N->12", "[Li]1OC2=CC=CC3=CC=CN->1=C23"]
)
def test_sdf_record_and_smiles_share_canonical_smiles(tmp_path, smiles):
    mol = Chem.MolFromSmiles(smiles, sanitize=False)
    mol.UpdatePropertyCache(strict=False)
    assert check_sdf(tmp_path / "input.sdf", mol).canonical == canonicalize_smiles(smiles)
