package main

import (
	"go/types"
	"slices"
)

// surface is all of a module that users can reach: what its public packages export, and the
// unexported and internal types that those expose, through an alias or a result, say.
type surface struct {
	module  *module
	objects map[*types.Package][]types.Object
}

func surfaceOf(m *module) surface {
	s := surface{m, map[*types.Package][]types.Object{}}
	for _, pkg := range m.public {
		s.objects[pkg] = nil
	}
	for _, pkg := range m.public {
		for _, name := range pkg.Scope().Names() {
			if object := pkg.Scope().Lookup(name); object.Exported() {
				s.add(object)
			}
		}
	}
	return s
}

func (s surface) add(object types.Object) {
	pkg := object.Pkg()
	if pkg == nil || !s.module.contains(pkg.Path()) || slices.Contains(s.objects[pkg], object) {
		return
	}
	s.objects[pkg] = append(s.objects[pkg], object)
	s.walk(object.Type())
	if _, isType := object.(*types.TypeName); !isType {
		return
	}
	switch t := object.Type().(type) {
	case *types.Alias:
		s.walkConstraints(t.TypeParams())
		s.walk(t.Rhs())
	case *types.Named:
		s.walkConstraints(t.TypeParams())
		s.walk(t.Underlying())
		for method := range t.Methods() {
			if method.Exported() {
				s.walk(method.Type())
			}
		}
	}
}

// named is a defined type or an alias.
type named interface {
	Obj() *types.TypeName
	TypeArgs() *types.TypeList
}

// walk adds the types that t mentions.
func (s surface) walk(t types.Type) {
	switch t := t.(type) {
	case named:
		s.add(t.Obj())
		for argument := range t.TypeArgs().Types() {
			s.walk(argument)
		}
	case *types.Map:
		s.walk(t.Key())
		s.walk(t.Elem())
	case interface{ Elem() types.Type }:
		s.walk(t.Elem())
	case *types.Signature:
		s.walkConstraints(t.TypeParams())
		s.walk(t.Params())
		s.walk(t.Results())
	case *types.Tuple:
		for variable := range t.Variables() {
			s.walk(variable.Type())
		}
	case *types.Struct:
		for field := range t.Fields() {
			if visible(field) {
				s.walk(field.Type())
			}
		}
	case *types.Interface:
		for embedded := range t.EmbeddedTypes() {
			s.walk(embedded)
		}
		for method := range t.ExplicitMethods() {
			s.walk(method.Type())
		}
	case *types.Union:
		for term := range t.Terms() {
			s.walk(term.Type())
		}
	}
}

func (s surface) walkConstraints(parameters *types.TypeParamList) {
	for parameter := range parameters.TypeParams() {
		s.walk(parameter.Constraint())
	}
}

// visible holds for an unexported embedded field too, since it may promote exported members.
func visible(field *types.Var) bool { return field.Exported() || field.Embedded() }
