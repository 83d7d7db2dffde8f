// Package token gets service-account tokens that are bound to a pod, and renews
// them before they expire.
//
// Ask a [Manager] for a token with [Manager.Token] whenever you need its value.
// The first call requests it, and later ones return the newest without waiting.
// While [Manager.Run] runs, each token is renewed when 80% of its life or 24
// hours have passed, and the functions given to [Manager.OnChange] hear of it.
// A failed renewal is retried, and the old token is served until it expires.
// Call [Manager.Forget] when the pod is gone.
//
// A token's age is measured on the node's own clock from the moment of the
// request, so it does not matter whether the API server's clock agrees.
//
// Package pod/volume uses a Manager for projected volumes. Nothing here depends
// on that: an agent that runs pods elsewhere can deliver the tokens as it likes.
package token
