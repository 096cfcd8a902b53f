"""What Dynamo, AOTAutograd and Inductor see: the graph pass, the operators and their lowering."""
