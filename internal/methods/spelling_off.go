//go:build nospellcheck

package methods

import "reflect"

// Listing a type's methods makes the linker keep every exported method in the
// program. A release whose tests have passed without this tag can save that space.
func checkSpelling(reflect.Type, []Optional) error { return nil }
