"""spark-submit jobs/train_recommender.py --help"""

from pathlib import Path

from sparkdl_criteria.apps import commands, main

if __name__ == "__main__":
    main.run(commands.train_recommender, conf=Path(__file__).resolve().parents[1] / "conf")
