//! Finds this machine's GPU.

use std::fs;
use std::path::{Path, PathBuf};

use super::{KernelError, Target};

pub(super) fn first_gpu() -> Result<Target, KernelError> {
    #[cfg(feature = "cuda")]
    let nvidia = super::cuda::device::target_of(0).map_err(|error| error.to_string());
    #[cfg(not(feature = "cuda"))]
    let nvidia = Err("this build lacks the feature `cuda`".to_string());
    nvidia.or_else(|cause| {
        listed_gpu(Path::new("/sys/class")).ok_or_else(|| KernelError::Unavailable {
            what: "GPU was found",
            cause: format!("{cause}; name a target, such as sm_90"),
        })
    })
}

/// Reads what Linux lists, so that neither ROCm nor oneAPI has to be loaded.
fn listed_gpu(classes: &Path) -> Option<Target> {
    let amd = entries(&classes.join("kfd/kfd/topology/nodes")).into_iter().find_map(|node| {
        let properties = fs::read_to_string(node.join("properties")).ok()?;
        let line = properties.lines().find_map(|line| line.strip_prefix("gfx_target_version "))?;
        // The CPUs are nodes too, with version 0.
        let version: u32 = line.trim().parse().ok().filter(|&version| version != 0)?;
        Some(Target::hip(version / 10_000, version / 100 % 100, version % 100))
    });
    let is_intel = |node: &PathBuf| {
        node.file_name().is_some_and(|name| name.to_string_lossy().starts_with("renderD"))
            && fs::read_to_string(node.join("device/vendor")).is_ok_and(|id| id.trim() == "0x8086")
    };
    amd.or_else(|| entries(&classes.join("drm")).iter().any(is_intel).then(Target::xpu))
}

/// The entries of a folder, with numbers in their order; none if it cannot be read.
pub(super) fn entries(folder: &Path) -> Vec<PathBuf> {
    let listing = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = listing.map(|entry| entry.path()).collect();
    paths.sort_by_cached_key(|path| (path.as_os_str().len(), path.clone()));
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(files: &[(&str, &str)], expected: Option<&str>) {
        let classes = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = classes.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert_eq!(listed_gpu(classes.path()), expected.map(|name| name.parse().unwrap()));
    }

    #[test]
    fn reads_the_first_gpu_that_linux_lists() {
        let cpu = ("kfd/kfd/topology/nodes/0/properties", "simd_count 0\ngfx_target_version 0\n");
        let second = ("kfd/kfd/topology/nodes/2/properties", "gfx_target_version 90010\n");
        let tenth = ("kfd/kfd/topology/nodes/10/properties", "gfx_target_version 120001\n");
        let intel = ("drm/renderD128/device/vendor", "0x8086\n");
        check(&[cpu, second, tenth, intel], Some("gfx90a"));
        check(&[cpu, tenth], Some("gfx1201"));
        check(&[cpu, intel], Some("xpu"));
        check(&[cpu, ("drm/renderD128/device/vendor", "0x1234\n")], None);
        check(&[], None);
    }
}
