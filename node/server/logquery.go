package server

import (
	"fmt"
	"net/url"
	"regexp"
	"regexp/syntax"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

// The kubelet's limits on a node log query.
const (
	maxServices      = 4
	maxServiceLength = 256
	maxTailLines     = 100_000
	logQueryTimeout  = 30 * time.Second
)

// serviceName has none of the characters that mean something in a path or to journalctl.
var serviceName = regexp.MustCompile(`^[a-zA-Z0-9_.:@-]+$`)

// A logQuery asks for the logs of some services, or for one file.
type logQuery struct {
	services []string
	files    []string
	filter   logFilter
}

// A logFilter selects entries of the journal. The zero value selects all, of earlier boots too.
type logFilter struct {
	since, until *time.Time
	tailLines    *int
	pattern      string
	// boot is 0 for this one, -1 for the one before, and so on.
	boot *int
}

func (f logFilter) isSet() bool { return f != logFilter{} }

func (q logQuery) isEmpty() bool {
	return len(q.services) == 0 && len(q.files) == 0 && !q.filter.isSet()
}

// parseLogQuery fails for a parameter that can't be read. Here and in validate, the
// messages are the kubelet's.
func parseLogQuery(values url.Values) (logQuery, error) {
	var q logQuery
	var problems field.ErrorList
	for _, name := range values["query"] {
		if strings.ContainsAny(name, `/\`) {
			q.files = append(q.files, name)
		} else if strings.TrimSpace(name) != "" {
			q.services = append(q.services, name)
		}
	}
	if values.Has("query") && q.isEmpty() {
		problems = append(problems, field.Invalid(field.NewPath("query"), values["query"], "may not be empty"))
	}
	instant := func(name string) *time.Time {
		text := values.Get(name)
		if text == "" {
			return nil
		}
		t, err := time.Parse(time.RFC3339, text)
		if err != nil {
			problems = append(problems, field.Invalid(field.NewPath(name), text, "invalid time format"))
		}
		return &t
	}
	number := func(name string) *int {
		text := values.Get(name)
		if text == "" {
			return nil
		}
		n, err := strconv.Atoi(text)
		if err != nil {
			problems = append(problems, field.Invalid(field.NewPath(name), text, err.Error()))
		}
		return &n
	}
	q.filter = logFilter{
		since:     instant("sinceTime"),
		until:     instant("untilTime"),
		boot:      number("boot"),
		tailLines: number("tailLines"),
		pattern:   values.Get("pattern"),
	}
	return q, problems.ToAggregate()
}

// validate fails for a query that is past a limit, or whose parts don't go together.
func (q logQuery) validate() error {
	path := field.NewPath("query")
	if len(q.services) > maxServices {
		return field.TooMany(path, len(q.services), maxServices)
	}
	var problems field.ErrorList
	for _, service := range q.services {
		if len(service) > maxServiceLength {
			problems = append(problems, field.Invalid(path, service, fmt.Sprintf("length must be less than %d", maxServiceLength+1)))
		} else if !serviceName.MatchString(service) {
			problems = append(problems, field.Invalid(path, service, "input contains unsupported characters"))
		}
	}
	switch {
	case len(q.files) == 0 && len(q.services) == 0:
		problems = append(problems, field.Required(path, "cannot be empty with options"))
	case len(q.files) > 0 && len(q.services) > 0:
		problems = append(problems, field.Invalid(path, fmt.Sprintf("%v, %v", q.files, q.services), "cannot specify a file and service"))
	case len(q.files) > 1:
		problems = append(problems, field.Invalid(path, q.files, "cannot specify more than one file"))
	case len(q.files) == 1 && q.filter.isSet():
		problems = append(problems, field.Invalid(path, q.files, "cannot specify file with options"))
	}
	return append(problems, q.filter.validate()...).ToAggregate()
}

func (f logFilter) validate() (problems field.ErrorList) {
	if f.since != nil && f.until != nil && f.since.After(*f.until) {
		problems = append(problems, field.Invalid(field.NewPath("untilTime"), f.until, "must be after `sinceTime`"))
	}
	if f.boot != nil && *f.boot > 0 {
		problems = append(problems, field.Invalid(field.NewPath("boot"), *f.boot, "must be less than 1"))
	}
	if f.tailLines != nil {
		for _, message := range validation.IsInRange(*f.tailLines, 0, maxTailLines) {
			problems = append(problems, field.Invalid(field.NewPath("tailLines"), *f.tailLines, message))
		}
	}
	if _, err := syntax.Parse(f.pattern, syntax.Perl); err != nil {
		problems = append(problems, field.Invalid(field.NewPath("pattern"), f.pattern, err.Error()))
	}
	return problems
}
