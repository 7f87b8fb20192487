"""Write a run's policy as one ONNX file, from raw observations to env actions."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", help="one of our run folders, an RL Zoo one, or a zip")
    parser.add_argument("-o", "--output", metavar="FILE", help="default: beside the model, ending in .onnx")
    parser.add_argument("--load-best", action="store_true", help="export best_model.zip rather than the last model")
    parser.add_argument(
        "--leave-out-wrappers", action="store_true", help="export without the vector wrappers that cannot be rebuilt"
    )


def run(args: argparse.Namespace) -> int:
    from sb3_ppo_variants.runs.export import export

    result = export(args.run_dir, args.output, best=args.load_best, leave_out_wrappers=args.leave_out_wrappers)
    print(f"Wrote {result.path}")
    for name, shape in result.inputs.items():
        print(f"  input   {name}: {shape}")
    for name in result.outputs:
        print(f"  output  {name}")
    if result.left_out:
        print(
            f"Not included, so apply them yourself if they change observations or actions: {', '.join(result.left_out)}"
        )
    return 0
