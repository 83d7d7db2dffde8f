// nodekit, and all that it requires, comes from ../with-checkout.
module example.com/vendoragent

go 1.26.0
