// Package methods finds optional methods that a value was meant to have and lacks.
// The compiler can't, because nothing says which interfaces the value should satisfy.
package methods

import (
	"fmt"
	"reflect"
)

// Optional is an interface that a value may or may not implement.
type Optional struct {
	iface reflect.Type
}

// Of returns the optional interface I.
func Of[I any]() Optional { return Optional{reflect.TypeFor[I]()} }

// Check returns an error if value seems meant to implement one of the interfaces,
// and does not. Base is the interface that it is given as.
func Check[Base any](value Base, optionals ...Optional) error {
	v := reflect.ValueOf(value)
	for _, optional := range optionals {
		if v.Type().Implements(optional.iface) {
			continue
		}
		if v.Kind() != reflect.Pointer && reflect.PointerTo(v.Type()).Implements(optional.iface) {
			return fmt.Errorf("%s implements %s only as a pointer: pass a pointer", v.Type(), optional.iface)
		}
		if inner := wrapped(v, reflect.TypeFor[Base](), optional.iface); inner != nil {
			return fmt.Errorf("%s wraps %s and hides that it implements %s: embed that interface too, or write its methods",
				v.Type(), inner, optional.iface)
		}
	}
	return checkSpelling(v.Type(), optionals)
}

// wrapped returns the type of a value that v wraps and that implements iface, or nil.
// A wrapper is a struct with a field of the base interface, or of a wider one.
func wrapped(v reflect.Value, base, iface reflect.Type) reflect.Type {
	v = reflect.Indirect(v)
	if v.Kind() != reflect.Struct {
		return nil
	}
	for _, field := range v.Fields() {
		if field.Kind() != reflect.Interface || field.IsNil() {
			continue
		}
		inner := field.Elem().Type()
		if field.Type().Implements(base) && inner.Implements(iface) {
			return inner
		}
	}
	return nil
}
