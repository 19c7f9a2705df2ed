"""The coin (MML 8.3): p ~ Beta(2, 2), and each flip ~ Bernoulli(p)."""

import mmlppl as mp

model = mp.Proportion("heads", prior=mp.Beta(2, 2))
data = {"heads": [True, True, True]}

if __name__ == "__main__":
    print(mp.mle(model, data), mp.map_estimate(model, data), mp.fit(model, data), mp.check(model, data), sep="\n\n")
