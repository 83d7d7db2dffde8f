package config

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/nodekit/nodekit/internal/editdistance"
	"github.com/nodekit/nodekit/node/preflight"
)

// report gathers everything that is wrong with a configuration, and knows which
// file or flag to blame for a field.
type report struct {
	origins map[string]string // field path → the file or flag that set it last
	// flagNames has what to call flags, for a caller that gave none.
	flagNames map[string]string
	errs      []error
	warnings  preflight.Report
	inert     preflight.Report // settings that nothing acts on
}

// setBy records that source replaced the field at path, and all below it.
func (r *report) setBy(path, source string) {
	maps.DeleteFunc(r.origins, func(p, _ string) bool { return strings.HasPrefix(p, path+".") })
	r.origins[path] = source
}

// origin returns what set the field or an enclosing one, or "" for a default.
func (r *report) origin(path string) string {
	for {
		if source, ok := r.origins[path]; ok {
			return source
		}
		end := strings.LastIndexAny(path, ".[")
		if end < 0 {
			return ""
		}
		path = path[:end]
	}
}

// describe names a field together with its origin, for use within a message.
func (r *report) describe(path string) string {
	if source := r.origin(path); source != "" {
		return fmt.Sprintf("%s (%s)", path, source)
	}
	return path
}

func (r *report) name(flag string) string { return cmp.Or(r.flagNames[flag], flag) }

// errorf reports a bad value in a field, or in a flag if path starts with dashes.
func (r *report) errorf(path, format string, args ...any) {
	path = r.name(path)
	if source := r.origin(path); source != "" {
		path = source + ": " + path
	}
	r.errs = append(r.errs, fmt.Errorf("%s: %w", path, fmt.Errorf(format, args...)))
}

func (r *report) warn(finding preflight.Finding) { r.warnings = append(r.warnings, finding) }

// warnf reports text that is ignored, as it is by the kubelet.
func (r *report) warnf(format string, args ...any) {
	r.warn(preflight.Finding{Outcome: preflight.NoEffect, Problem: fmt.Sprintf(format, args...)})
}

// effect is what comes of a setting that is not acted on.
type effect struct {
	outcome     preflight.Outcome
	consequence string
}

func (r *report) notActedOn(path string, e effect) {
	r.inert = append(r.inert, preflight.Finding{Outcome: e.outcome, Problem: r.describe(path), Consequence: e.consequence})
}

// result returns what [Flags.Load] and [New] do.
func (r *report) result(cfg *Config) (*Config, []string, error) {
	warnings := problems(r.warnings)
	if len(r.inert) > 0 {
		warnings = append(warnings, "set, but not acted on: "+strings.Join(problems(r.inert), ", "))
	}
	if len(r.errs) > 0 {
		return nil, warnings, errors.Join(r.errs...)
	}
	return cfg, warnings, nil
}

func problems(findings preflight.Report) (texts []string) {
	for _, finding := range findings {
		texts = append(texts, finding.Problem)
	}
	return texts
}

func (r *report) findings() preflight.Report {
	var fatal preflight.Report
	for _, err := range r.errs {
		fatal = append(fatal, preflight.Finding{Outcome: preflight.WillNotStart, Problem: err.Error()})
	}
	return slices.Concat(fatal, r.warnings, r.inert)
}

// suggestion proposes the candidate that a mistyped name probably means. It is
// empty if none is near.
func suggestion[T ~string](name T, candidates []T) string {
	best, bestDistance := T(""), min((len(name)+1)/3, 3)+1
	for _, candidate := range slices.Sorted(slices.Values(candidates)) {
		if gap := len(name) - len(candidate); max(gap, -gap) >= bestDistance {
			continue
		}
		if d := editdistance.Between(strings.ToLower(string(name)), strings.ToLower(string(candidate))); d < bestDistance {
			best, bestDistance = candidate, d
		}
	}
	if best == "" {
		return ""
	}
	return fmt.Sprintf("; did you mean %q?", best)
}
