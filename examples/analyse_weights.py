"""Which of six beliefs about the weather does the data support, and how surely?"""

import mlnood

rules = mlnood.Rules.parse("""
    concept cloudy
    concept rain
    concept wet
    concept windy
    concept monday

    rain_needs_clouds: rain -> cloudy
    rain_wets:         rain -> wet
    mostly_dry:        not wet
    monday_blues:      monday -> rain
    wind_dries:        windy -> not wet
    calm_mondays:      monday -> not windy
""")

# The first three are true. The first is so strong that these rows never break it.
world = mlnood.MLN(rules.with_weights([9, 2.5, 1, 0, 0, 0]))
days, later_days = world.sample(2000, seed=0), world.sample(2000, seed=1)

posterior = mlnood.posterior(rules, days)
print(posterior.summary())

print("\nThe supported rules, as a rule file:\n")
print(posterior.prune())

print("Do later days break each rule as often as the posterior predicts?\n")
print(posterior.check(later_days))

print("\nDoes it hurt to drop `mostly_dry` with the three unsupported rules?\n")
print(posterior.compare(mlnood.posterior(rules[:2], days, "normal"), later_days))

print("\nRain from a clear sky, on dry ground:\n")
odd_day = {"cloudy": [0], "rain": [1], "wet": [0], "windy": [0], "monday": [0]}
print(posterior.explain(odd_day)[0])
