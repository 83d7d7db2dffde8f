//go:build !nospellcheck

package methods

import (
	"fmt"
	"reflect"
	"strings"

	"github.com/nodekit/nodekit/internal/editdistance"
)

// checkSpelling returns an error if t has a method that is nearly one of an
// interface that t does not implement.
func checkSpelling(t reflect.Type, optionals []Optional) error {
	// A method that belongs to an interface that t implements is no slip.
	accounted := map[string]bool{}
	var missing []reflect.Type
	for _, optional := range optionals {
		if !t.Implements(optional.iface) {
			missing = append(missing, optional.iface)
			continue
		}
		for method := range optional.iface.Methods() {
			accounted[method.Name] = true
		}
	}
	for have := range t.Methods() {
		if accounted[have.Name] {
			continue
		}
		for _, iface := range missing {
			for want := range iface.Methods() {
				if accounted[want.Name] || !resembles(have, want) {
					continue
				}
				return fmt.Errorf("%s has the method %s, which would never be called: %s needs %s",
					t, have.Name, iface, signatures(iface))
			}
		}
	}
	return nil
}

// resembles reports whether a type's method seems meant as an interface's.
func resembles(have, want reflect.Method) bool {
	if strings.EqualFold(have.Name, want.Name) {
		return true
	}
	// Among short names, a letter makes another word.
	const shortName = 6
	if len(want.Name) > shortName && editdistance.Between(strings.ToLower(have.Name), strings.ToLower(want.Name)) <= 2 {
		return true
	}
	return takesSameArgs(have.Type, want.Type)
}

// takesSameArgs reports whether both methods take one of the structs that exist only
// as a hook's arguments.
func takesSameArgs(have, want reflect.Type) bool {
	if want.NumIn() == 0 {
		return false
	}
	args := want.In(want.NumIn() - 1)
	return strings.HasSuffix(args.Name(), "Args") && have.In(have.NumIn()-1) == args
}

func signatures(iface reflect.Type) string {
	var all []string
	for method := range iface.Methods() {
		all = append(all, method.Name+strings.TrimPrefix(method.Type.String(), "func"))
	}
	return strings.Join(all, " and ")
}
