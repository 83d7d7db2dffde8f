// Package methods finds optional methods that a value was meant to have and lacks.
// The compiler can't, because nothing says which interfaces the value should satisfy.
package methods

import (
	"fmt"
	"iter"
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
			return hides(v.Type(), inner, optional)
		}
	}
	return checkSpelling(v.Type(), optionals)
}

// CheckFields returns an error if value has a field that is a Base too, and hides one of
// that field's interfaces. It suits a Base that nothing holds except to wrap it.
func CheckFields[Base any](value Base, optionals ...Optional) error {
	for field := range fieldsOf(value) {
		if !field.Type().Implements(reflect.TypeFor[Base]()) {
			continue
		}
		if err := checkHidden(reflect.TypeOf(value), field.Type(), optionals); err != nil {
			return err
		}
	}
	return nil
}

// CheckWrapper returns an error if outer holds a value of inner's type, and hides one of its interfaces.
func CheckWrapper[Base any](outer, inner Base, optionals ...Optional) error {
	for field := range fieldsOf(outer) {
		if field.Type() == reflect.TypeOf(inner) {
			return checkHidden(reflect.TypeOf(outer), field.Type(), optionals)
		}
	}
	return nil
}

// fieldsOf yields the fields of a struct, or of a pointer to one. Of an interface, it yields what that holds.
func fieldsOf[T any](value T) iter.Seq[reflect.Value] {
	return func(yield func(reflect.Value) bool) {
		v := reflect.Indirect(reflect.ValueOf(value))
		if v.Kind() != reflect.Struct {
			return
		}
		for _, field := range v.Fields() {
			if field.Kind() == reflect.Interface {
				field = field.Elem()
			}
			if field.IsValid() && !yield(field) {
				return
			}
		}
	}
}

func checkHidden(outer, inner reflect.Type, optionals []Optional) error {
	for _, optional := range optionals {
		if inner.Implements(optional.iface) && !outer.Implements(optional.iface) {
			return hides(outer, inner, optional)
		}
	}
	return nil
}

func hides(outer, inner reflect.Type, optional Optional) error {
	return fmt.Errorf("%s wraps %s and hides that it implements %s: embed that interface too, or write its methods", outer, inner, optional.iface)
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
