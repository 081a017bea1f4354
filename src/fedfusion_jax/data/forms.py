"""How each partition is written. Its factory in `partition` has the same name."""

FORMS = {
    "iid": "iid",
    "groups": "groups:30,10,5,3,2",
    "shards": "shards:2",
    "classes": "classes:2",
    "dirichlet": "dirichlet:0.5 or dirichlet:0.5,balanced",
    "mixture": "mixture:0.1",
    "longtail": "longtail:20",
    "quantity": "quantity:0.5",
    "noise": "noise:0.1",
    "rotate": "rotate:4 or rotate:32,10,5,3",
    "relabel": "relabel:25,15,10",
    "natural": "natural or natural:20,10,5,3",
}
