//! The job id of a command that was given none.

use std::ffi::OsString;
use std::path::Path;

use crate::store::content_hash;

/// Modules that start the real program.
const LAUNCHERS: [&str; 5] = ["torch.distributed.", "accelerate.", "deepspeed.", "cProfile", "pdb"];

/// The script's name and a hash of its arguments. Folders and the launcher's options are left out,
/// so that the id survives a move, and a change of port or world size.
pub(super) fn derive(command: &[OsString]) -> String {
    let words: Vec<_> = command.iter().map(|word| word.to_string_lossy()).collect();
    let is_script = |position: &usize| {
        let word = &words[*position];
        let is_module = *position > 0 && words[position - 1] == "-m";
        (word.ends_with(".py") && !word.starts_with('-'))
            || (is_module && !LAUNCHERS.iter().any(|launcher| word.starts_with(launcher)))
    };
    let script = (0..words.len()).find(is_script).unwrap_or(0);
    let name = Path::new(&*words[script]).file_name().unwrap_or_default().to_string_lossy();
    let name = name.strip_suffix(".py").unwrap_or(&name);
    let arguments = words[script + 1..].join("\0");
    format!("{name}-{}", &content_hash(arguments.as_bytes())[..8])
}

#[cfg(test)]
mod tests {
    fn derive(command: &str) -> String {
        super::derive(&command.split(' ').map(Into::into).collect::<Vec<_>>())
    }

    #[test]
    fn the_launcher_and_the_folder_do_not_count() {
        let plain = derive("python train.py --lr 3");
        assert!(plain.starts_with("train-"), "{plain}");
        for command in [
            "python3 -u /moved/train.py --lr 3",
            "torchrun --nproc-per-node 8 --master-port 1234 train.py --lr 3",
            "python -m torch.distributed.run train.py --lr 3",
            "./train.py --lr 3",
        ] {
            assert_eq!(derive(command), plain, "{command}");
        }
    }

    #[test]
    fn the_script_and_its_arguments_do() {
        assert_ne!(derive("python train.py --lr 3"), derive("python train.py --lr 4"));
        assert_ne!(derive("python -c a"), derive("python -c b"));
        assert!(derive("python -m pkg.serve --config conf.py").starts_with("pkg.serve-"));
    }
}
