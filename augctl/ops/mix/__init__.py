"""Apply steps that mix two cases: CarveMix, splice, CutMix and Mixup. `augctl.mixing` samples the steps."""
