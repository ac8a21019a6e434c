use shapewise::kernel::{KernelError, Target};

fn capabilities(name: &str) -> String {
    let target: Target = name.parse().unwrap();
    let flags = [
        ("ampere+", target.is_ampere_or_newer()),
        ("hopper", target.is_hopper()),
        ("hopper+", target.is_hopper_or_newer()),
        ("blackwell", target.is_blackwell()),
        ("ultra", target.is_blackwell_ultra()),
        ("sm12x", target.is_sm12x()),
        ("cdna", target.is_cdna()),
        ("cdna2", target.is_cdna2()),
        ("cdna3", target.is_cdna3()),
        ("cdna4", target.is_cdna4()),
        ("rdna3", target.is_rdna3()),
        ("rdna4", target.is_rdna4()),
        ("gfx1250", target.is_gfx1250()),
        ("roles", target.supports_warp_specialization()),
        ("tma", target.supports_tma(None)),
    ];
    let mut words = vec![target.to_string(), target.backend().to_string()];
    words.extend(target.warp_size().map(|size| format!("warp={size}")));
    words.extend(target.lds_bytes().map(|bytes| format!("lds={bytes}")));
    words.extend(flags.iter().filter(|(_, holds)| *holds).map(|(flag, _)| flag.to_string()));
    words.join(" ")
}

#[test]
fn each_target_has_its_capabilities() {
    let names = "sm_75 sm_80 SM89 sm_90 sm_90a sm_100f sm_103 sm_110 sm_121 gfx908 gfx90a \
                 gfx942:sramecc+:xnack- gfx950 gfx1030 gfx1100 gfx1151 gfx1201 gfx1250 xpu interpreter";
    let lines: Vec<_> = names.split(' ').map(capabilities).collect();
    insta::assert_snapshot!(lines.join("\n"), @r"
    sm_75 cuda warp=32
    sm_80 cuda warp=32 ampere+
    sm_89 cuda warp=32 ampere+
    sm_90 cuda warp=32 ampere+ hopper hopper+ roles tma
    sm_90a cuda warp=32 ampere+ hopper hopper+ roles tma
    sm_100f cuda warp=32 ampere+ hopper+ blackwell roles tma
    sm_103 cuda warp=32 ampere+ hopper+ blackwell ultra roles tma
    sm_110 cuda warp=32 ampere+ hopper+ blackwell roles tma
    sm_121 cuda warp=32 ampere+ hopper+ sm12x roles tma
    gfx908 hip warp=64 lds=65536
    gfx90a hip warp=64 lds=65536 cdna cdna2
    gfx942 hip warp=64 lds=65536 cdna cdna3
    gfx950 hip warp=64 lds=163840 cdna cdna4
    gfx1030 hip warp=32 lds=65536
    gfx1100 hip warp=32 lds=65536 rdna3
    gfx1151 hip warp=32 lds=65536 rdna3
    gfx1201 hip warp=32 lds=65536 rdna4
    gfx1250 hip warp=32 lds=65536 gfx1250
    xpu xpu
    interpreter interpreter roles tma
    ");
}

#[test]
fn tma_depends_on_the_assembler() {
    let [ampere, hopper, interpreter] =
        ["sm_80", "sm_90", "interpreter"].map(|name| name.parse::<Target>().unwrap());
    let releases = [(11, 8), (12, 0), (12, 2), (12, 3), (13, 0)].map(Some);
    assert_eq!(releases.map(|own| hopper.supports_tma(own)), [false, false, false, true, true]);
    assert_eq!(
        releases.map(|own| hopper.supports_tma_by_value(own)),
        [false, true, true, true, true]
    );
    assert_eq!(releases.map(|own| interpreter.supports_tma(own)), [true; 5]);
    assert_eq!(releases.map(|own| ampere.supports_tma_by_value(own)), [false; 5]);
    assert!(hopper.tma_element_types().contains(&"bfloat16"));
    assert!(!hopper.tma_element_types().contains(&"float64"));
    assert!(ampere.tma_element_types().is_empty());
}

#[test]
fn an_unknown_name_is_an_error_that_repeats_it() {
    let names =
        ["", "sm_", "sm_9", "sm_999", "sm_80a", "sm_90f", "sm_+90", "sm_090", "sm_9é", "h100"];
    for name in names.into_iter().chain(["gfx", "gfx9", "gfx94g", "gfx9420", "gfx942:x", "gfxé42"])
    {
        let error = name.parse::<Target>().unwrap_err();
        assert!(matches!(error, KernelError::Target { .. }));
        assert!(error.to_string().starts_with(&format!("target `{name}`: it is unknown")));
    }
}
