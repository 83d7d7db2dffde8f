// Package podgen makes valid pods from seeds. Between them they set every field that the node
// supports, and a test fails for a field that none sets.
//
// A pod has one plot, which says how it fares, and some traits, which don't change that. Both
// are in traits.yaml. The pods expect these in their namespace and on their node:
//
//   - a ConfigMap "settings" with the key "colour", and a Secret "secret" with "password"
//   - a bound claim "data", and nothing named "absent"
//   - a RuntimeClass "other" with an overhead of 10m and 4Mi
//   - a seccomp profile "allow.json"
package podgen

import (
	"bytes"
	"cmp"
	_ "embed" // for the traits
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"text/template"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"
)

//go:embed traits.yaml
var traitsTemplate string

// World is what the pods refer to by names that vary.
type World struct {
	// Image and OtherImage have busybox.
	Image, OtherImage string
	HostDir           string
	// Driver is a CSI driver that has inline volumes.
	Driver string
}

// A Case is a pod, and how it fares.
type Case struct {
	Plot
	Traits []string
	// Pod lacks its namespace and node.
	Pod *v1.Pod
	// Debugger is to be added once the pod is ready, if it is not nil.
	Debugger *v1.EphemeralContainer
}

// Plot says what to wait for.
type Plot struct {
	Name string
	// DeleteAfter is the reason of an event at which to delete the pod, or "".
	DeleteAfter string
	// Until holds when the pod has settled. Its zero fields don't count.
	Until struct {
		Ready bool
		Phase v1.PodPhase
		// Waiting is the reason of the container "main", or "any".
		Waiting string
		Event   string
	}
	// Unsteady means that what the pod has in the runtime depends on timing. Silent means that its events do.
	Unsteady, Silent bool
}

// object is one of JSON.
type object = map[string]any

// part is what plots and traits have in common.
type part struct {
	// Weight makes it that many times as likely as usual.
	Weight int
	// Excludes names the traits that don't go with it.
	Excludes []string
	// Spec is merged into the pod's: lists are joined.
	Spec object
}

type plot struct {
	Plot
	part
	// Main is merged into the container of that name, and Debug is an ephemeral container.
	Main, Debug object
}

type trait struct {
	Name string
	part
	// Adds names a container that the pod gains.
	Adds role
	// Container is merged into some of the containers that For allows.
	Container object
	For       scope
}

// role is a container's name.
type role string

const (
	mainRole role = "main"
	other    role = "other"
	sidecar  role = "sidecar"
	initRole role = "init"
	writer   role = "writer" // an init container that writes the file of variables
	debugger role = "debugger"
)

type scope string

var scopes = map[scope][]role{
	"main":    {mainRole},
	"lasting": {mainRole, other, sidecar},
	"regular": {mainRole, other, sidecar, initRole},
	"":        {mainRole, other, sidecar, initRole, debugger},
}

// traitOdds is the chance of a trait of weight 1, as one in so many.
const traitOdds = 7

// Generate returns the case for a seed.
func Generate(seed uint64, world World) (*Case, error) {
	g := &generator{World: world, Port: 20000 + seed%10000, dice: rand.New(rand.NewPCG(seed, 0)), spec: object{}, containers: map[role]object{}}
	plots, traits, err := g.render()
	if err != nil {
		return nil, fmt.Errorf("traits.yaml: %w", err)
	}
	var deck []plot
	for _, p := range plots {
		deck = append(deck, slices.Repeat([]plot{p}, max(p.Weight, 1))...)
	}
	plot := deck[g.dice.IntN(len(deck))]
	chosen := g.choose(traits, plot.Excludes)

	c := &Case{Plot: plot.Plot}
	g.add(mainRole)
	if plot.Debug != nil {
		merge(g.add(debugger), plot.Debug)
	}
	for _, t := range chosen {
		c.Traits = append(c.Traits, t.Name)
		if t.Adds != "" {
			g.add(t.Adds)
		}
	}
	for _, t := range chosen {
		g.apply(t)
	}
	merge(g.spec, plot.Spec)
	merge(g.containers[mainRole], plot.Main)
	return c, g.assemble(c, fmt.Sprint("pod-", seed))
}

// generator is the state of one call of Generate. Its exported fields are the template's.
type generator struct {
	World
	Port uint64

	dice       *rand.Rand
	spec       object
	containers map[role]object
}

func (g *generator) render() ([]plot, []trait, error) {
	pick := func(choices ...any) any { return choices[g.dice.IntN(len(choices))] }
	parsed, err := template.New("").Funcs(template.FuncMap{"pick": pick}).Parse(traitsTemplate)
	if err != nil {
		return nil, nil, err
	}
	var text bytes.Buffer
	if err := parsed.Execute(&text, g); err != nil {
		return nil, nil, err
	}
	var file struct {
		Plots  []plot
		Traits []trait
	}
	err = yaml.UnmarshalStrict(text.Bytes(), &file)
	return file.Plots, file.Traits, err
}

// choose returns traits of which none excludes another.
func (g *generator) choose(traits []trait, excluded []string) (chosen []trait) {
	for _, i := range g.dice.Perm(len(traits)) {
		t := traits[i]
		clashes := slices.ContainsFunc(chosen, func(c trait) bool { return slices.Contains(t.Excludes, c.Name) })
		if clashes || slices.Contains(excluded, t.Name) || g.dice.IntN(traitOdds) >= max(t.Weight, 1) {
			continue
		}
		chosen = append(chosen, t)
		excluded = slices.Concat(excluded, t.Excludes)
	}
	return chosen
}

func (g *generator) add(r role) object {
	const idle = "trap 'exit 0' TERM; while :; do sleep 3600 & wait; done"
	c := object{"name": r, "image": g.Image, "command": []any{"sh", "-c"}, "args": []any{idle}}
	switch r {
	case mainRole:
		c["args"] = []any{fmt.Sprintf("httpd -p %d -h /etc; %s", g.Port, idle)}
	case initRole:
		c["args"] = []any{"true"}
	case writer:
		c["args"], c["volumeMounts"] = []any{"echo KEY=value >/env/file"}, []any{object{"name": "env", "mountPath": "/env"}}
	case sidecar:
		c["restartPolicy"] = v1.ContainerRestartPolicyAlways
	case other, debugger:
	}
	g.containers[r] = c
	return c
}

// apply gives a trait to the pod, and to at least one container.
func (g *generator) apply(t trait) {
	merge(g.spec, t.Spec)
	present := slices.DeleteFunc(slices.Clone(scopes[t.For]), func(r role) bool { return g.containers[r] == nil })
	sure := present[g.dice.IntN(len(present))]
	for _, r := range present {
		if r == sure || g.dice.IntN(2) == 0 {
			merge(g.containers[r], t.Container)
		}
	}
}

// merge joins maps and lists, but for a command line, which it replaces like any other value.
func merge(into, from object) {
	for key, value := range from {
		switch value := value.(type) {
		case object:
			existing, ok := into[key].(object)
			if !ok {
				existing = object{}
			}
			merge(existing, value)
			into[key] = existing
		case []any:
			existing, _ := into[key].([]any)
			if key == "command" || key == "args" {
				existing = nil
			}
			into[key] = slices.Concat(existing, value)
		default:
			into[key] = value
		}
	}
}

func (g *generator) assemble(c *Case, name string) error {
	for field, roles := range map[string][]role{"initContainers": {writer, initRole, sidecar}, "containers": {mainRole, other}, "ephemeralContainers": {debugger}} {
		for _, r := range roles {
			if container := g.containers[r]; container != nil {
				merge(g.spec, object{field: []any{container}})
			}
		}
	}
	encoded, err := json.Marshal(g.spec)
	if err != nil {
		return err
	}
	c.Pod = &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"app": "generated"}}}
	spec := &c.Pod.Spec
	if err := yaml.UnmarshalStrict(encoded, spec); err != nil {
		return fmt.Errorf("%s with %q: %w", c.Name, c.Traits, err)
	}
	spec.TerminationGracePeriodSeconds = cmp.Or(spec.TerminationGracePeriodSeconds, new(int64(2)))
	if len(spec.EphemeralContainers) > 0 {
		c.Debugger, spec.EphemeralContainers = &spec.EphemeralContainers[0], nil
	}
	return nil
}
